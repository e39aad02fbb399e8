"""The words that Treadle itself puts in a prompt."""

import json
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

from treadle.structured.format_spellings import spellings_in
from treadle.structured.outline import outline
from treadle.types.reply import Reply
from treadle.types.request import PastCall, Request, Turn
from treadle_types.grammar import Json, Node, OneOf, Regex, Text

SEARCHED = 2 << 20  # characters of a message in which to look for the schema; twice the largest schema


def with_format_instructions(request: Request) -> Request:
    """A grammar constrains a model but tells it nothing: names and descriptions work only if it reads them.

    The text goes in the last user turn, after its media and ahead of its words. Small models do best with it there,
    every step of an agent sees the same prompt, and the inputs of a `map` share it in the prefix cache.
    """
    if not (request.shape and request.shape.show):
        return request
    turns = list(request.turns)
    asking = [index for index, turn in enumerate(turns) if turn.role in ("system", "user")]
    said = [part[:SEARCHED] for index in asking for part in turns[index].parts if isinstance(part, str)]
    text = _instruction(request.shape.node, said)
    if text is None:
        return request
    if request.tools and request.tool_choice != "none":
        text = "Call the tools that you need first. Then:\n" + text
    last = max(asking, key=lambda index: (turns[index].role == "user", index), default=None)
    if last is None:
        return request.with_turns([Turn("user", (text,)), *turns])
    parts = turns[last].parts
    place = max((index + 1 for index, part in enumerate(parts) if not isinstance(part, str)), default=0)
    first, *others = parts[place:] or [""]
    turns[last] = replace(turns[last], parts=(*parts[:place], f"{text}\n\n{first}" if first else text, *others))
    return request.with_turns(turns)


def _instruction(node: Node, said: Sequence[str]) -> str | None:
    """None when the prompt has it already, or when a grammar's source would only confuse."""
    match node:
        case Json(schema):
            text, spellings = _for_schema(schema)
            present = (_words(part) for part in said if "{" in part)
            return None if any(words >= spelling for words in present for spelling in spellings) else text
        case Regex(pattern) if not any(pattern in part for part in said):
            return f"Answer with text that matches this regular expression: {pattern}"
        case OneOf(options):
            choices = [option.text for option in options if isinstance(option, Text)]
            if not _words(" ".join(said)) >= _words(" ".join(choices)):
                return "Answer with one of these:\n" + "\n".join(f"- {choice}" for choice in choices)
    return None


@lru_cache(maxsize=64)
def _for_schema(text: str) -> tuple[str, list[set[str]]]:
    """The instruction, and the words that the schema would have in a prompt, however it was laid out there."""
    schema = json.loads(text)
    incidental = {"additionalproperties", "true", "false", "null"}  # these vary with how it was printed
    spellings = [_words(written) - incidental for written in (text, json.dumps(schema))]
    if outlined := outline(schema):
        return outlined, spellings
    formats = [f"Write each {format}." for format in spellings_in(schema)]
    return "\n".join(["Answer in JSON that is valid under this schema:", text, *formats]), spellings


def _words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text.lower()))


def correction(reply: Reply) -> Sequence[Turn]:
    """The turns that show a model its invalid answer, and why it is so."""
    calls = tuple(PastCall(call.id, call.name, call.arguments) for call in reply.tool_calls)
    said = Turn("assistant", (reply.text,), reply.reasoning, calls)
    if calls:
        return [said, *(Turn("tool", (f"Not run, because {reply.error}",), call_id=c.id, name=c.name) for c in calls)]
    complaint = str(reply.error)
    return [said, Turn("user", (f"{complaint[0].upper()}{complaint[1:]}\nCorrect this, and answer again.",))]
