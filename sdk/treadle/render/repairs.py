"""Rewrites a draft for a template that cannot write all of it, and finds the fewest rewrites that will do."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import combinations, groupby

from treadle.render.draft import Message, Placeholder, PromptDraft, joined, written
from treadle.types.request import PastCall
from treadle_parsers import Format


def _merged(messages: Iterable[Message], role: str) -> list[Message]:
    """Each run of turns in `role` as one turn."""
    merged: list[Message] = []
    for mergeable, group in groupby(messages, key=lambda message: message.role == role):
        run = list(group)
        if mergeable and len(run) > 1:
            reasoning = "\n\n".join(filter(None, (message.reasoning for message in run)))
            calls = tuple(call for message in run for call in message.calls)
            run = [Message(role, joined(*(message.parts for message in run)), reasoning, calls)]
        merged += run
    return merged


def _always_tools(draft: PromptDraft, format: Format) -> PromptDraft:
    return replace(draft, always_tools=True)


def _always_reasoning(draft: PromptDraft, format: Format) -> PromptDraft:
    return replace(draft, always_reasoning=True)


def _complete_tools(draft: PromptDraft) -> PromptDraft:
    """Gives every tool the two fields that the API calls optional and many templates do not."""
    defaults = {"description": "", "parameters": {"type": "object", "properties": {}}}
    return replace(draft, tools=tuple({**tool, "function": defaults | tool["function"]} for tool in draft.tools))


def _content_as_text(draft: PromptDraft, format: Format) -> PromptDraft:
    return replace(draft, content_as=str)


def _content_as_lists(draft: PromptDraft, format: Format) -> PromptDraft:
    return replace(draft, content_as=list)


def _one_call_a_turn(draft: PromptDraft, format: Format) -> PromptDraft:
    """Parallel calls in a row, each followed by its result."""
    messages: list[Message] = []
    waiting: list[PastCall] = []
    for message in draft.messages:
        while waiting and not (message.role == "tool" and messages[-1].calls):
            messages.append(Message("assistant", calls=(waiting.pop(0),)))
        messages.append(replace(message, calls=message.calls[:1]))
        waiting += message.calls[1:]
    return draft.having([*messages, *(Message("assistant", calls=(call,)) for call in waiting)])


def _text_before_calls(draft: PromptDraft, format: Format) -> PromptDraft:
    messages: list[Message] = []
    for message in draft.messages:
        apart = message.calls and message.parts
        messages += [Message("assistant", message.parts), replace(message, parts=())] if apart else [message]
    return draft.having(messages)


def _calls_in_text(message: Message, format: Format) -> Message:
    if not message.calls:
        return message
    *earlier, last = message.parts or ("",)
    if isinstance(last, Placeholder):
        earlier, last = [*earlier, last], ""
    return replace(message, parts=(*earlier, written(format.write_turn(last, message.calls))), calls=())


def _write_malformed_calls(draft: PromptDraft, format: Format) -> PromptDraft:
    return draft.having(
        _calls_in_text(message, format) if any(isinstance(call.arguments, str) for call in message.calls) else message
        for message in draft.messages
    )


def _write_calls(draft: PromptDraft, format: Format) -> PromptDraft:
    return draft.having(_calls_in_text(message, format) for message in draft.messages)


def _arguments_as_json(draft: PromptDraft, format: Format) -> PromptDraft:
    def serialized(call: PastCall) -> PastCall:
        if isinstance(call.arguments, str):
            return call
        return replace(call, arguments=json.dumps(call.arguments, ensure_ascii=False))

    return draft.having(replace(message, calls=tuple(map(serialized, message.calls))) for message in draft.messages)


def _write_results(draft: PromptDraft, format: Format) -> PromptDraft:
    def result(message: Message) -> Message:
        pictures = [part for part in message.parts if isinstance(part, Placeholder)]
        text = "\n".join(part for part in message.parts if not isinstance(part, Placeholder))
        return Message("user", (written(format.write_result(text, message.name, message.call_id)), *pictures))

    if not any(message.role == "tool" for message in draft.messages):
        return draft
    return draft.having(_merged((result(m) if m.role == "tool" else m for m in draft.messages), "user"))


def _write_tools(draft: PromptDraft, format: Format) -> PromptDraft:
    if not draft.tools:
        return draft
    listing, (first, *rest) = [written(format.write_tools(draft.tools))], draft.messages
    if first.role != "system":
        first, rest = Message("system"), [first, *rest]
    return replace(draft, messages=(replace(first, parts=joined(first.parts, listing)), *rest), tools=())


def _system_as_user(messages: Sequence[Message]) -> Sequence[Message]:
    if not any(message.role == "system" for message in messages):
        return messages
    return _merged((replace(m, role="user") if m.role == "system" else m for m in messages), "user")


def _one_system_turn(draft: PromptDraft, format: Format) -> PromptDraft:
    """Later system turns stay where they are, as the user's, so that the prompt before them does not change."""
    first, *rest = _merged(draft.messages, "system")
    return draft.having([first, *_system_as_user(rest)])


def _no_system_turn(draft: PromptDraft, format: Format) -> PromptDraft:
    return draft.having(_system_as_user(draft.messages))


def _alternate(draft: PromptDraft, format: Format) -> PromptDraft:
    messages = _merged(_merged(draft.messages, "user"), "assistant")
    start = int(messages[0].role == "system")
    if start == len(messages) or messages[start].role != "user":
        messages.insert(start, Message("user"))
    return draft.having(messages)


Repair = Callable[[PromptDraft, Format], PromptDraft]
Repairs = frozenset[Repair]

RARE_SPELLINGS = (_content_as_lists, _always_reasoning, _always_tools)
SPELLINGS = (_content_as_text, *RARE_SPELLINGS)
HELP_WITH_CALLS = (_one_call_a_turn, _text_before_calls, _write_malformed_calls, _arguments_as_json)
# These leave what any template can write: user and assistant turns of plain text.
PLAINEST = (_write_calls, _write_results, _write_tools, _one_system_turn, _no_system_turn, _alternate)
IN_ORDER: tuple[Repair, ...] = (_content_as_text, *HELP_WITH_CALLS, *PLAINEST, *RARE_SPELLINGS)


def repaired(draft: PromptDraft, repairs: Repairs, format: Format) -> PromptDraft:
    if _write_calls in repairs:
        repairs -= {_arguments_as_json}  # the format's writer takes text for a malformed call
    for repair in IN_ORDER:
        if repair in repairs:
            draft = repair(draft, format)
    return draft


def plainer_and_plainer(draft: PromptDraft, format: Format) -> Iterator[PromptDraft]:
    yield draft
    if draft.tools:
        yield _complete_tools(draft)
        yield _write_tools(draft, format)
    yield repaired(draft, frozenset(PLAINEST), format)


def fewest_repairs(suffice: Callable[[Repairs], bool]) -> Repairs | None:
    """None if no repairs suffice. The template's own way of writing a thing is kept wherever it works."""
    for few in _subsets(IN_ORDER, most=1):
        if suffice(few):
            return few
    # Faults hide one another, so start from the plainest draft and give back to the template what it can take.
    repairs = next(filter(suffice, (spelling.union(PLAINEST) for spelling in _subsets(SPELLINGS))), None)
    if repairs is None:
        return None
    repairs = next(filter(suffice, [repairs - {_alternate}]), repairs)
    without_calls = repairs - {_write_calls, _write_results}, repairs - {_write_calls}
    helped = (fewer | helps for fewer in without_calls for helps in _subsets(HELP_WITH_CALLS))
    repairs = next(filter(suffice, helped), repairs)
    for repair in (_write_results, _write_tools, _no_system_turn, _one_system_turn, _alternate, *SPELLINGS):
        repairs = next(filter(suffice, [repairs - {repair}]), repairs)
    return repairs


def _subsets(repairs: Sequence[Repair], most: int | None = None) -> Iterator[Repairs]:
    """The smallest first."""
    for size in range((most or len(repairs)) + 1):
        yield from map(frozenset, combinations(repairs, size))
