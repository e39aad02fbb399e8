"""The one error hierarchy. Every message is a single line that names the cause."""

from typing import Any


class TreadleError(Exception):
    """Base of every error that Treadle raises on purpose."""


class RequestError(TreadleError, ValueError):
    """An option or message is malformed, out of range or not supported."""


class ModelError(TreadleError):
    """The model cannot be found, loaded or run."""


class MediaError(TreadleError):
    """A file cannot be read, or the model cannot take it."""


class SchemaError(TreadleError):
    """The schema or grammar is unusable."""


class ContextLengthError(TreadleError):
    """The prompt does not fit in the model's context."""


class ServerError(TreadleError):
    """The engine or server is closed, asleep, overloaded or unreachable, or it failed. The request may be fine."""


class OverloadedError(ServerError):
    """Too many requests are waiting. The same request may succeed later."""


class RequestTimeoutError(ServerError, TimeoutError):
    """A call did not finish within its `timeout`, and was cancelled."""


class OutputError(TreadleError):
    """The answer is invalid or was cut off.

    Args:
        message: What is wrong with it.
        text: What the model wrote. It is kept as `.text`.
    """

    def __init__(self, message: str, text: str = "") -> None:
        super().__init__(message)
        self.text = text


class StepLimitError(TreadleError):
    """An agent loop reached `max_steps`.

    Args:
        message: The cause.
        messages: The conversation so far. It is kept as `.messages`, which `run` takes to continue.
    """

    def __init__(self, message: str, messages: list[Any] | None = None) -> None:
        super().__init__(message)
        self.messages = messages or []
