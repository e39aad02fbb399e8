"""Rewrites a draft for a template that cannot render all of it, and finds the fewest rewrites that work."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import combinations, groupby
from typing import Any

from treadle.render.draft import DraftMessage, Placeholder, PromptDraft, join_parts, segments_text
from treadle.types.request import PastCall
from treadle_parsers import Format

Repair = Callable[[PromptDraft, Format], PromptDraft]
Repairs = frozenset[Repair]


def _merge_runs(messages: Iterable[DraftMessage], role: str) -> list[DraftMessage]:
    """Each run of turns in `role` as one turn."""
    merged: list[DraftMessage] = []
    for mergeable, group in groupby(messages, key=lambda message: message.role == role):
        run = list(group)
        if mergeable and len(run) > 1:
            reasoning = "\n\n".join(filter(None, (message.reasoning for message in run)))
            calls = tuple(call for message in run for call in message.calls)
            run = [DraftMessage(role, join_parts(*(message.parts for message in run)), reasoning, calls)]
        merged += run
    return merged


def _setting(**fields: Any) -> Repair:
    """A repair that changes only how the template receives the draft."""
    return lambda draft, format: replace(draft, **fields)


_content_as_text, _content_as_lists = _setting(content_as=str), _setting(content_as=list)
_always_reasoning, _always_tools = _setting(always_reasoning=True), _setting(always_tools=True)


def _complete_tools(draft: PromptDraft) -> PromptDraft:
    """Gives every tool the two fields that the API calls optional and many templates do not."""
    defaults = {"description": "", "parameters": {"type": "object", "properties": {}}}
    return replace(draft, tools=tuple({**tool, "function": defaults | tool["function"]} for tool in draft.tools))


def _one_call_per_turn(draft: PromptDraft, format: Format) -> PromptDraft:
    """Parallel calls in a row, each followed by its result."""
    messages: list[DraftMessage] = []
    waiting: list[PastCall] = []
    for message in draft.messages:
        while waiting and not (message.role == "tool" and messages[-1].calls):
            messages.append(DraftMessage("assistant", calls=(waiting.pop(0),)))
        messages.append(replace(message, calls=message.calls[:1]))
        waiting += message.calls[1:]
    return draft.with_messages([*messages, *(DraftMessage("assistant", calls=(call,)) for call in waiting)])


def _text_before_calls(draft: PromptDraft, format: Format) -> PromptDraft:
    messages: list[DraftMessage] = []
    for message in draft.messages:
        has_both = message.calls and message.parts
        messages += [DraftMessage("assistant", message.parts), replace(message, parts=())] if has_both else [message]
    return draft.with_messages(messages)


def _calls_in_text(message: DraftMessage, format: Format) -> DraftMessage:
    if not message.calls:
        return message
    *earlier, last = message.parts or ("",)
    if isinstance(last, Placeholder):
        earlier, last = [*earlier, last], ""
    return replace(message, parts=(*earlier, segments_text(format.write_turn(last, message.calls))), calls=())


def _write_malformed_calls(draft: PromptDraft, format: Format) -> PromptDraft:
    return draft.with_messages(
        _calls_in_text(message, format) if any(isinstance(call.arguments, str) for call in message.calls) else message
        for message in draft.messages
    )


def _write_calls(draft: PromptDraft, format: Format) -> PromptDraft:
    return draft.with_messages(_calls_in_text(message, format) for message in draft.messages)


def _arguments_as_json(draft: PromptDraft, format: Format) -> PromptDraft:
    def serialized(call: PastCall) -> PastCall:
        if isinstance(call.arguments, str):
            return call
        return replace(call, arguments=json.dumps(call.arguments, ensure_ascii=False))

    return draft.with_messages(
        replace(message, calls=tuple(map(serialized, message.calls))) for message in draft.messages
    )


def _write_results(draft: PromptDraft, format: Format) -> PromptDraft:
    def result(message: DraftMessage) -> DraftMessage:
        pictures = [part for part in message.parts if isinstance(part, Placeholder)]
        text = "\n".join(part for part in message.parts if not isinstance(part, Placeholder))
        return DraftMessage(
            "user", (segments_text(format.write_result(text, message.name, message.call_id)), *pictures)
        )

    if not any(message.role == "tool" for message in draft.messages):
        return draft
    return draft.with_messages(_merge_runs((result(m) if m.role == "tool" else m for m in draft.messages), "user"))


def _write_tools(draft: PromptDraft, format: Format) -> PromptDraft:
    if not draft.tools:
        return draft
    listing, (first, *rest) = [segments_text(format.write_tools(draft.tools))], draft.messages
    if first.role != "system":
        first, rest = DraftMessage("system"), [first, *rest]
    return replace(draft, messages=(replace(first, parts=join_parts(first.parts, listing)), *rest), tools=())


def _system_as_user(messages: Sequence[DraftMessage]) -> Sequence[DraftMessage]:
    if not any(message.role == "system" for message in messages):
        return messages
    return _merge_runs((replace(m, role="user") if m.role == "system" else m for m in messages), "user")


def _one_system_turn(draft: PromptDraft, format: Format) -> PromptDraft:
    """Later system turns stay where they are, as the user's, so that the prompt before them does not change."""
    first, *rest = _merge_runs(draft.messages, "system")
    return draft.with_messages([first, *_system_as_user(rest)])


def _no_system_turn(draft: PromptDraft, format: Format) -> PromptDraft:
    return draft.with_messages(_system_as_user(draft.messages))


def _alternate_roles(draft: PromptDraft, format: Format) -> PromptDraft:
    messages = _merge_runs(_merge_runs(draft.messages, "user"), "assistant")
    start = int(messages[0].role == "system")
    if start == len(messages) or messages[start].role != "user":
        messages.insert(start, DraftMessage("user"))
    return draft.with_messages(messages)


RARE_FIELD_REPAIRS = (_content_as_lists, _always_reasoning, _always_tools)
FIELD_REPAIRS = (_content_as_text, *RARE_FIELD_REPAIRS)
CALL_REPAIRS = (_one_call_per_turn, _text_before_calls, _write_malformed_calls, _arguments_as_json)
# These leave what any template can write: user and assistant turns of plain text.
PLAIN_TEXT_REPAIRS = (_write_calls, _write_results, _write_tools, _one_system_turn, _no_system_turn, _alternate_roles)
REPAIR_ORDER: tuple[Repair, ...] = (_content_as_text, *CALL_REPAIRS, *PLAIN_TEXT_REPAIRS, *RARE_FIELD_REPAIRS)


def apply_repairs(draft: PromptDraft, repairs: Repairs, format: Format) -> PromptDraft:
    """Applies the repairs in `REPAIR_ORDER`."""
    if _write_calls in repairs:
        repairs -= {_arguments_as_json}  # the format's writer takes text for a malformed call
    for repair in REPAIR_ORDER:
        if repair in repairs:
            draft = repair(draft, format)
    return draft


def fallback_drafts(draft: PromptDraft, format: Format) -> Iterator[PromptDraft]:
    """Yields the draft, and then simpler versions to try if the template fails on it."""
    yield draft
    if draft.tools:
        yield _complete_tools(draft)
        yield _write_tools(draft, format)
    yield apply_repairs(draft, frozenset(PLAIN_TEXT_REPAIRS), format)


def fewest_repairs(suffice: Callable[[Repairs], bool]) -> Repairs | None:
    """Finds a small set of repairs that `suffice` accepts, or None. The template's own style is preferred."""
    for single in _subsets(REPAIR_ORDER, max_size=1):
        if suffice(single):
            return single
    # One failure can hide another, so start from plain text and remove each repair that proves unnecessary.
    repairs = next(filter(suffice, (spelling.union(PLAIN_TEXT_REPAIRS) for spelling in _subsets(FIELD_REPAIRS))), None)
    if repairs is None:
        return None
    repairs = next(filter(suffice, [repairs - {_alternate_roles}]), repairs)
    without_calls = repairs - {_write_calls, _write_results}, repairs - {_write_calls}
    candidates = (fewer | call_repairs for fewer in without_calls for call_repairs in _subsets(CALL_REPAIRS))
    repairs = next(filter(suffice, candidates), repairs)
    for repair in (_write_results, _write_tools, _no_system_turn, _one_system_turn, _alternate_roles, *FIELD_REPAIRS):
        repairs = next(filter(suffice, [repairs - {repair}]), repairs)
    return repairs


def _subsets(repairs: Sequence[Repair], max_size: int | None = None) -> Iterator[Repairs]:
    """Yields subsets of the repairs, the smallest first."""
    for size in range((max_size or len(repairs)) + 1):
        yield from map(frozenset, combinations(repairs, size))
