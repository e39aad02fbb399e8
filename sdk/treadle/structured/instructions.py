"""The text that Treadle adds to a prompt: format instructions, and the error shown before a retry."""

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

MAX_SEARCHED_CHARACTERS = 2 << 20  # of a message, for a copy of the schema; twice the largest schema


def with_format_instructions(request: Request) -> Request:
    """Describe the answer's format in the prompt, since a grammar tells the model no names or descriptions.

    The text goes in the last user turn, after its media and ahead of its words. Small models do best with it there,
    every step of an agent sees the same prompt, and the inputs of a `map` share it in the prefix cache.
    """
    if not (request.shape and request.shape.show):
        return request
    turns = list(request.turns)
    prompt_turns = [index for index, turn in enumerate(turns) if turn.role in ("system", "user")]
    prompt_texts = [
        part[:MAX_SEARCHED_CHARACTERS] for index in prompt_turns for part in turns[index].parts if isinstance(part, str)
    ]
    text = _instruction(request.shape.node, prompt_texts)
    if text is None:
        return request
    if request.tools and request.tool_choice != "none":
        text = "Call the tools that you need first. Then:\n" + text
    last = max(prompt_turns, key=lambda index: (turns[index].role == "user", index), default=None)
    if last is None:
        return request.with_turns([Turn("user", (text,)), *turns])
    parts = turns[last].parts
    position = max((index + 1 for index, part in enumerate(parts) if not isinstance(part, str)), default=0)
    first, *others = parts[position:] or [""]
    turns[last] = replace(turns[last], parts=(*parts[:position], f"{text}\n\n{first}" if first else text, *others))
    return request.with_turns(turns)


def _instruction(node: Node, prompt_texts: Sequence[str]) -> str | None:
    """The instruction for a format. None if the prompt has it already, or if it is a grammar's source text."""
    match node:
        case Json(schema):
            text, spellings = _for_schema(schema)
            present = (_words(part) for part in prompt_texts if "{" in part)
            return None if any(words >= spelling for words in present for spelling in spellings) else text
        case Regex(pattern) if not any(pattern in part for part in prompt_texts):
            return f"Answer with text that matches this regular expression: {pattern}"
        case OneOf(options):
            choices = [option.text for option in options if isinstance(option, Text)]
            if not _words(" ".join(prompt_texts)) >= _words(" ".join(choices)):
                return "Answer with one of these:\n" + "\n".join(f"- {choice}" for choice in choices)
    return None


@lru_cache(maxsize=64)
def _for_schema(text: str) -> tuple[str, list[set[str]]]:
    """The instruction, and the words that the schema would have in a prompt, however it was laid out there."""
    schema = json.loads(text)
    incidental = {"additionalproperties", "true", "false", "null"}  # these vary with how it was printed
    spellings = [_words(written) - incidental for written in (text, json.dumps(schema))]
    if field_list := outline(schema):
        return field_list, spellings
    formats = [f"Write each {format}." for format in spellings_in(schema)]
    return "\n".join(["Answer in JSON that is valid under this schema:", text, *formats]), spellings


def _words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text.lower()))


def retry_turns(reply: Reply) -> Sequence[Turn]:
    """The turns that show a model its invalid answer, and why it is so."""
    calls = tuple(PastCall(call.id, call.name, call.arguments) for call in reply.tool_calls)
    answer = Turn("assistant", (reply.text,), reply.reasoning, calls)
    if calls:
        return [answer, *(Turn("tool", (f"Not run, because {reply.error}",), call_id=c.id, name=c.name) for c in calls)]
    message = str(reply.error)
    return [answer, Turn("user", (f"{message[0].upper()}{message[1:]}\nCorrect this, and answer again.",))]
