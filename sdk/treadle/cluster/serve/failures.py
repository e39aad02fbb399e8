"""What a client is told when its replica fails it, in its own protocol, however far the answer had got."""

from collections.abc import Mapping

from starlette.types import Message, Scope

from treadle.cores.remote.wire import JOB_ROUTE, MODEL_ROUTE, Failure, write_event
from treadle.server.api.common.replies import error_event
from treadle.server.encoding import compact
from treadle.server.http.errors import HttpError, anthropic_error, json_response, openai_error

TRY_AGAIN_LATER = 1013  # a websocket's closing code


def last_words(refusal: HttpError, scope: Scope, head: Message | None) -> list[Message]:
    """`head` is the message that began the answer. With no words, the connection is closed, which a client can tell."""
    path, error = scope["path"], openai_error(refusal)
    anthropic = path.startswith("/v1/messages") or b"anthropic-version" in dict(scope["headers"])
    if head is None:
        response = json_response(anthropic_error(refusal) if anthropic else error, refusal.status, refusal.headers)
        kind = "http.response" if scope["type"] == "http" else "websocket.http.response"
        start = {"type": f"{kind}.start", "status": refusal.status, "headers": response.raw_headers}
        return [start, {"type": f"{kind}.body", "body": response.body}]
    if head["type"] == "websocket.accept":
        event = {"type": "websocket.send", "text": compact({"type": "error", "event_id": "event_lost", **error})}
        return [event, {"type": "websocket.close", "code": TRY_AGAIN_LATER}]
    if not dict(head["headers"]).get(b"content-type", b"").startswith(b"text/event-stream"):
        return []
    if path in (JOB_ROUTE, MODEL_ROUTE):
        text = write_event(Failure("ServerError", str(refusal)))
    elif anthropic:
        text = _named_error(anthropic_error(refusal))
    elif path == "/v1/responses":  # flat, as the client's type has it, and nested, which makes the client raise
        text = _named_error({**error["error"], "type": "error", **error})
    else:
        text = error_event(refusal)
    return [{"type": "http.response.body", "body": text.encode()}]


def _named_error(members: Mapping[str, object]) -> str:
    return f"event: error\ndata: {compact(members)}\n\n"
