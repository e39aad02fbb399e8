"""Extraction from many inputs, on the machinery of `map`."""

from collections.abc import Generator, Mapping
from typing import Any

from treadle.concurrency.flow import Wait
from treadle.extraction.extractor import Extractor
from treadle.extraction.models import ModelChoice
from treadle.extraction.record import Extraction
from treadle.types.reply import Reply
from treadle.types.request import Request


class ExtractionWork:
    """What `Mapper` does with each input."""

    def __init__(self, extractor: Extractor, models: ModelChoice) -> None:
        self._extractor, self._models = extractor, models
        self.check, self.request, self.described = extractor.check_schema, extractor.request, extractor.described

    @property
    def identity(self) -> str:
        return self._models.identity

    def run(self, request: Request) -> Generator[Wait, None, Reply]:
        return self._extractor.extract(self._models, request)

    def stored(self, reply: Reply) -> dict[str, Any]:
        assert isinstance(reply, Extraction)
        return self._extractor.stored(reply)

    def restored(self, request: Request, stored: Mapping[str, Any]) -> Reply | None:
        return self._extractor.restored(request, stored)
