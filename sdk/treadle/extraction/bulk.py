"""Extraction from many inputs, on the machinery of `map`."""

from collections.abc import Generator, Mapping
from typing import Any

from treadle.concurrency.flow import Wait
from treadle.extraction.extractor import Extractor
from treadle.extraction.models import ModelChoice
from treadle.extraction.record import Extraction, Extractions
from treadle.types.reply import Reply
from treadle.types.request import Request


class ExtractionWork:
    """What `Mapper` does with each input. Its reply is an `Extraction`, or `Extractions` for pages or documents."""

    def __init__(self, extractor: Extractor, models: ModelChoice) -> None:
        self._extractor, self._models = extractor, models
        self.check, self.request, self.described = extractor.check_schema, extractor.request, extractor.described

    @property
    def identity(self) -> str:
        return self._models.identity

    def run(self, request: Request) -> Generator[Wait, None, Reply]:
        if self._extractor.each == "file":
            return self._extractor.extract(self._models, request)
        return self._extractor.extract_each(self._models, request)

    def stored(self, reply: Reply) -> dict[str, Any]:
        if isinstance(reply, Extractions):
            has_failed = any(record.error for record in reply.records)
            return {"records": None if has_failed else list(map(self._extractor.stored, reply.records))}
        assert isinstance(reply, Extraction)
        return self._extractor.stored(reply)

    def restored(self, request: Request, stored: Mapping[str, Any]) -> Reply | None:
        if "records" not in stored:
            return self._extractor.restored(request, stored)
        if stored["records"] is None:  # a page failed, and is tried again as a file that failed is
            return None
        return Extractions(request, [self._extractor.restored(request, record) for record in stored["records"]])
