"""Reports a replica's failure to its client, in the client's protocol, even in the middle of a stream."""

from collections.abc import Mapping

from starlette.types import Message, Scope

from treadle.cores.remote.wire import JOB_ROUTE, MODEL_ROUTE, Failure, write_event
from treadle.server.api.common.replies import error_event
from treadle.server.encoding import compact
from treadle.server.http.errors import HttpError, anthropic_error, json_response, openai_error

TRY_AGAIN_LATER = 1013  # a websocket's closing code


def error_messages(http_error: HttpError, scope: Scope, start_message: Message | None) -> list[Message]:
    """Build the ASGI messages that end a response with an error.

    `start_message` began the response, if it has begun. With no messages, the connection is only closed.
    """
    path, error = scope["path"], openai_error(http_error)
    anthropic = path.startswith("/v1/messages") or b"anthropic-version" in dict(scope["headers"])
    if start_message is None:
        response = json_response(
            anthropic_error(http_error) if anthropic else error, http_error.status, http_error.headers
        )
        kind = "http.response" if scope["type"] == "http" else "websocket.http.response"
        start = {"type": f"{kind}.start", "status": http_error.status, "headers": response.raw_headers}
        return [start, {"type": f"{kind}.body", "body": response.body}]
    if start_message["type"] == "websocket.accept":
        event = {"type": "websocket.send", "text": compact({"type": "error", "event_id": "event_lost", **error})}
        return [event, {"type": "websocket.close", "code": TRY_AGAIN_LATER}]
    if not dict(start_message["headers"]).get(b"content-type", b"").startswith(b"text/event-stream"):
        return []
    if path in (JOB_ROUTE, MODEL_ROUTE):
        text = write_event(Failure("ServerError", str(http_error)))
    elif anthropic:
        text = _named_error(anthropic_error(http_error))
    elif path == "/v1/responses":  # flat, as the client's type has it, and nested, which makes the client raise
        text = _named_error({**error["error"], "type": "error", **error})
    else:
        text = error_event(http_error)
    return [{"type": "http.response.body", "body": text.encode()}]


def _named_error(members: Mapping[str, object]) -> str:
    return f"event: error\ndata: {compact(members)}\n\n"
