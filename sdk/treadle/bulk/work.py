"""What a bulk job does with each input."""

from collections.abc import Callable, Generator, Mapping
from typing import Any, Protocol

from treadle.bulk.checkpoint import restored_reply, stored_reply
from treadle.concurrency.flow import Wait
from treadle.intake import with_input
from treadle.structured.answer import answer
from treadle.types.job import Core
from treadle.types.reply import Reply
from treadle.types.request import Request


class BulkWork(Protocol):
    """The steps that `Mapper` takes for each input. `ChatWork` and `ExtractionWork` implement it."""

    @property
    def identity(self) -> str:
        """Identifies the models, for a checkpoint's keys."""

    @property
    def check(self) -> Callable[[], object] | None:
        """A function that raises for a mistake in the whole job, such as a bad schema. It may block."""

    def request(self, input: Any, /) -> Request:
        """Check one input, and build its request."""

    def described(self, request: Request, /) -> Request:
        """Add to a request everything else that decides its reply, for a checkpoint's key."""

    def run(self, request: Request) -> Generator[Wait, None, Reply]:
        """Answer one request."""

    def stored(self, reply: Reply) -> dict[str, Any]:
        """Convert a reply to JSON data for a checkpoint."""

    def restored(self, request: Request, stored: Mapping[str, Any]) -> Reply | None:
        """Rebuild a reply from a checkpoint's data. None means that the input must run again."""


class ChatWork:
    """Answers each input as `chat` does."""

    def __init__(self, core: Core, settings: Request, retries: int) -> None:
        self._core, self._settings, self._retries = core, settings, retries
        self.check = settings.shape.reader if settings.shape else None

    @property
    def identity(self) -> str:
        return self._core.identity

    def request(self, input: Any) -> Request:
        return with_input(self._settings, input)

    def described(self, request: Request) -> Request:
        return request

    def run(self, request: Request) -> Generator[Wait, None, Reply]:
        reply = yield from answer(self._core, request, self._retries)
        if reply.error and request.shape:
            raise reply.error
        return reply

    def stored(self, reply: Reply) -> dict[str, Any]:
        return stored_reply(reply)

    def restored(self, request: Request, stored: Mapping[str, Any]) -> Reply | None:
        return restored_reply(request, stored)
