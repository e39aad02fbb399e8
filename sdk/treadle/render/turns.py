"""Converts the caller's turns to escaped messages."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

from treadle.render.draft import DraftMessage, Placeholder
from treadle.render.escaping import ControlTokenEscaper
from treadle.render.media.placing import MediaPlacer
from treadle.types.request import PastCall, Turn
from treadle_parsers import Format


def results_in_call_order(turns: Sequence[Turn]) -> list[Turn]:
    """Sorts tool results into their calls' order, since most templates show no ids to pair them by."""
    ordered: list[Turn] = []
    for is_result, run in groupby(turns, key=lambda turn: turn.role == "tool"):
        calls = ordered[-1].calls if is_result and ordered else ()
        places: dict[str | None, int] = {call.id: place for place, call in enumerate(calls)}
        ordered += sorted(run, key=lambda turn: places.get(turn.call_id, len(places)))
    return ordered


def read_parts(turn: Turn, placer: MediaPlacer) -> list[str]:
    """A turn's text and placeholders. A file's text joins the text around it, on lines of its own."""
    parts: list[str] = []
    after_file = False
    for part in filter(None, turn.parts):
        is_file = not isinstance(part, str)
        for piece in [part] if isinstance(part, str) else placer.read(part):
            if (is_file or after_file) and parts and not any(isinstance(p, Placeholder) for p in (parts[-1], piece)):
                parts[-1] += "\n" + piece
            else:
                parts.append(piece)
        after_file = is_file
    return parts


def escape_turns(
    turns: Sequence[Turn], parts: Sequence[Sequence[str]], escaper: ControlTokenEscaper, format: Format
) -> list[DraftMessage]:
    """Builds a message from each turn and its `parts`, with escaped text and call ids in the format's shape."""
    messages: list[DraftMessage] = []
    latest: dict[str | None, PastCall] = {}  # by the id that the caller knows; some clients reuse them
    count = 0
    for turn, texts in zip(turns, parts, strict=True):
        calls = []
        for call in turn.calls:
            call_id = escaper.text(format.fit_call_id(call.id, call.name, count))
            calls.append(PastCall(call_id, escaper.text(call.name), escaper.data(call.arguments, keys_are_tags=True)))
            latest[call.id], count = calls[-1], count + 1
        safe = [text if isinstance(text, Placeholder) else escaper.text(text) for text in texts]
        if turn.role == "assistant" and texts and not turn.reasoning:
            safe[0] = _with_reasoning_block(texts[0], escaper, format) or safe[0]
        name = escaper.text(turn.name or "")
        message = DraftMessage(turn.role, tuple(safe), escaper.text(turn.reasoning), tuple(calls), name=name)
        if turn.role == "tool" and (answered := latest.get(turn.call_id)):
            message = replace(message, call_id=answered.id, name=answered.name)
        elif turn.role == "tool":
            message = replace(message, call_id=escaper.text(format.fit_call_id(turn.call_id or "", name, count)))
        messages.append(message)
    return messages


def _with_reasoning_block(text: str, escaper: ControlTokenEscaper, format: Format) -> str | None:
    """Escapes text that starts with a reasoning block, keeping the block's two markers. Otherwise returns None."""
    opener, closer = format.reasoning_opener, format.reasoning_closer
    if not opener or not closer or not text.lstrip().startswith(opener):
        return None
    space, _, rest = text.partition(opener)
    reasoning, closed, answer = rest.partition(closer)
    return space + opener + escaper.text(reasoning) + closed + escaper.text(answer)
