"""The words that Treadle itself puts in a prompt."""

import json
from collections.abc import Sequence
from dataclasses import replace

from treadle.reply import Reply
from treadle.request import PastCall, Request, Turn


def with_shape_shown(request: Request) -> Request:
    """A grammar constrains a model, but tells it nothing: descriptions and field names work only if it reads them."""
    shape = request.shape
    if not (shape and shape.show and shape.schema is not None):
        return request
    text = "Answer in JSON with this schema:\n" + json.dumps(shape.schema)
    turns = list(request.turns)
    last = max((index for index, turn in enumerate(turns) if turn.role == "user"), default=0)
    turns[last] = replace(turns[last], parts=(*turns[last].parts, "\n\n" + text))
    return request.with_turns(turns)


def correction(reply: Reply) -> Sequence[Turn]:
    """The turns that show a model its invalid answer, and why it is so."""
    calls = tuple(PastCall(call.id, call.name, call.arguments) for call in reply.tool_calls)
    said = Turn("assistant", (reply.text,), reply.reasoning, calls)
    if calls:
        return [said, *(Turn("tool", (f"Not run, because {reply.error}",), call_id=c.id, name=c.name) for c in calls)]
    complaint = str(reply.error)
    return [said, Turn("user", (f"{complaint[0].upper()}{complaint[1:]}\nCorrect this, and answer again.",))]
