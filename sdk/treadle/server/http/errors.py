"""Maps exceptions to HTTP statuses and codes, and writes each protocol's error object."""

import logging
import re
from collections.abc import Mapping
from typing import Any

from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.types import Scope

from treadle.cores.remote import ERROR_HEADER
from treadle.server.encoding import compact
from treadle_types import errors

MAX_MESSAGE = 2000  # characters; a message may quote a request, whose values can be of any size

_STATUSES: Mapping[type[Exception], tuple[int, str | None]] = {
    errors.ContextLengthError: (400, "context_length_exceeded"),
    errors.SchemaError: (400, "invalid_schema"),
    errors.MediaError: (400, "invalid_media"),
    errors.RequestError: (400, None),
    errors.ModelError: (400, None),  # it cannot do what was asked; one that cannot load is a 500
    errors.OutputError: (422, "invalid_output"),  # clients retry a 5xx, and would fail again
    errors.OverloadedError: (429, "rate_limit_exceeded"),
    errors.TreadleError: (500, None),
}
_OPENAI_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = {**_OPENAI_TYPES, 404: "not_found_error", 413: "request_too_large", 503: "overloaded_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "1"}}


class HttpError(Exception):
    """An error for a client, independent of protocol. `raised` is the class that a remote `LLM` raises for it."""

    def __init__(
        self, status: int, message: str, code: str | None = None, param: str | None = None, raised: type | None = None
    ) -> None:
        if len(message) > MAX_MESSAGE:  # its reason may come before or after the quotation
            message = f"{message[: MAX_MESSAGE // 2]}...{message[-MAX_MESSAGE // 2 + 3 :]}"
        super().__init__(message)
        self.status, self.code, self.param = status, code, param
        self.headers = dict(_HEADERS.get(status, {}))
        if raised:
            self.headers[ERROR_HEADER] = raised.__name__

    @classmethod
    def of(cls, error: Exception) -> "HttpError":
        """Convert any exception. An unexpected one is logged, and its message is not sent."""
        http_error = cls._converted(error)
        # A traceback would keep the request's body in a cycle, which only a slow, full collection frees.
        cause: BaseException | None = error
        while cause is not None:
            cause.__traceback__, cause.__context__, cause = None, None, cause.__context__
        return http_error

    @classmethod
    def _converted(cls, error: Exception) -> "HttpError":
        if isinstance(error, HttpError):
            return error
        if isinstance(error, HTTPException):
            http_error = cls(error.status_code, error.detail)
            http_error.headers.update(error.headers or {})
            return http_error
        for kind, (status, code) in _STATUSES.items():
            if isinstance(error, kind):
                return cls(status, str(error), code, raised=type(error))
        logging.getLogger("treadle.server").error("a request failed", exc_info=error)
        return cls(500, "the server failed; its log has the cause")


def json_response(content: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    # ASCII only, so that a lone surrogate quoted from a request cannot fail the response.
    return Response(compact(content), status, headers, "application/json")


def is_anthropic(scope: Scope) -> bool:
    """Whether a request's errors take Anthropic's shape, and not OpenAI's."""
    return scope["path"].startswith("/v1/messages") or b"anthropic-version" in dict(scope["headers"])


def openai_error(http_error: HttpError) -> dict[str, Any]:
    kind = _OPENAI_TYPES.get(http_error.status, "server_error" if http_error.status >= 500 else "invalid_request_error")
    return {"error": {"message": str(http_error), "type": kind, "param": http_error.param, "code": http_error.code}}


def anthropic_error(http_error: HttpError) -> dict[str, Any]:
    kind = _ANTHROPIC_TYPES.get(http_error.status, "api_error" if http_error.status >= 500 else "invalid_request_error")
    message = str(http_error)
    if http_error.code == "context_length_exceeded":  # agents start to compact on these words, and read the numbers
        if numbers := re.match(r"\D*(\d+) tokens\D+(\d+)", message):
            message = f"{numbers[1]} tokens > {numbers[2]} maximum"
        message = f"prompt is too long: {message}"
    return {"type": "error", "error": {"type": kind, "message": message}}
