"""Reports a replica's failure to its client, in the client's protocol, even in the middle of a stream."""

from starlette.types import Message, Scope

from treadle.cores.remote.wire import JOB_ROUTE, MODEL_ROUTE, READ_ROUTE, Failure, write_event
from treadle.server.api.common.replies import error_event, named_event
from treadle.server.encoding import compact
from treadle.server.http.errors import HttpError, anthropic_error, is_anthropic, json_response, openai_error

TRY_AGAIN_LATER = 1013  # a websocket's closing code


def error_messages(http_error: HttpError, scope: Scope, start_message: Message | None) -> list[Message]:
    """Build the ASGI messages that end a response with an error.

    `start_message` began the response, if it has begun. With no messages, the connection is only closed.
    """
    path, anthropic = scope["path"], is_anthropic(scope)
    error = anthropic_error(http_error) if anthropic else openai_error(http_error)
    if start_message is None:
        response = json_response(error, http_error.status, http_error.headers)
        kind = "http.response" if scope["type"] == "http" else "websocket.http.response"
        start = {"type": f"{kind}.start", "status": http_error.status, "headers": response.raw_headers}
        return [start, {"type": f"{kind}.body", "body": response.body}]
    if start_message["type"] == "websocket.accept":
        text = compact({"type": "error", "event_id": "event_lost", **openai_error(http_error)})
        return [{"type": "websocket.send", "text": text}, {"type": "websocket.close", "code": TRY_AGAIN_LATER}]
    if not dict(start_message["headers"]).get(b"content-type", b"").startswith(b"text/event-stream"):
        return []
    if path in (JOB_ROUTE, MODEL_ROUTE, READ_ROUTE):
        text = write_event(Failure("ServerError", str(http_error)))
    elif anthropic:
        text = named_event("error", **error)
    elif path == "/v1/responses":  # flat, as the client's type has it, and nested, which makes the client raise
        text = named_event("error", **error["error"] | {"type": "error"}, **error)
    else:
        text = error_event(http_error)
    return [{"type": "http.response.body", "body": text.encode()}]
