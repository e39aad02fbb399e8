"""Extraction from many inputs, on the machinery of `map`."""

from collections.abc import Mapping
from typing import Any

from treadle.concurrency.flow import Task
from treadle.extraction.extractor import Extractor
from treadle.extraction.models import ModelChoice
from treadle.extraction.record import Extraction, Extractions
from treadle.types.reply import Reply
from treadle.types.request import Request


class ExtractionWork:
    """What `Mapper` does with each input. Its reply is an `Extraction`, or `Extractions` for pages or documents."""

    def __init__(self, extractor: Extractor, models: ModelChoice) -> None:
        self._extractor, self._models = extractor, models
        self.check, self.request, self.for_key = extractor.check_schema, extractor.request, extractor.for_key

    @property
    def identity(self) -> str:
        return self._models.identity

    def run(self, request: Request) -> Task[Reply]:
        if self._extractor.each == "file":
            return self._extractor.extract(self._models, request)
        return self._extractor.extract_each(self._models, request)

    def to_checkpoint(self, reply: Reply) -> dict[str, Any]:
        if isinstance(reply, Extractions):
            has_failed = any(record.error for record in reply.records)
            return {"records": None if has_failed else list(map(self._extractor.to_checkpoint, reply.records))}
        assert isinstance(reply, Extraction)
        return self._extractor.to_checkpoint(reply)

    def from_checkpoint(self, request: Request, stored: Mapping[str, Any]) -> Reply | None:
        if "records" not in stored:
            return self._extractor.from_checkpoint(request, stored)
        if stored["records"] is None:  # a page failed, and is tried again as a file that failed is
            return None
        return Extractions(request, [self._extractor.from_checkpoint(request, record) for record in stored["records"]])
