"""The finished record: valid data, with each value's sources and the reasons for a person to check it."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Generic

from treadle.extraction.schema.pointers import KeyPath, join_pointer
from treadle.extraction.sources import Source, SourceText
from treadle.extraction.values import ABSENT, ONLY_PLACEHOLDER, Branch, Leaf, leaves_of
from treadle.types.job import End, Usage
from treadle.types.reply import Reply, ReplyBuilder, T
from treadle.types.request import Request
from treadle_types.errors import OutputError, TreadleError


@dataclass
class Record:
    """All that extraction found, as plain data. The mappings are keyed by JSON Pointer."""

    model: str
    data: Any = None
    sources: dict[str, list[Source]] = field(default_factory=dict)
    review: dict[str, str] = field(default_factory=dict)
    confidence: dict[str, float] = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)
    pages: str | None = None  # these are set where the record is for a part of a file
    attachment: str | None = None
    file: str | None = None

    def flag(self, pointer: str, reason: str) -> None:
        self.review[pointer] = f"{self.review[pointer]}; {reason}" if pointer in self.review else reason

    def fill(self, root: Any, source_text: SourceText) -> None:
        """Take the data, sources and flags from a checked answer."""
        data = self._assembled(root, (), source_text)
        self.data = None if data is ABSENT else data

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Record:
        sources = {pointer: [Source(**source) for source in found] for pointer, found in stored["sources"].items()}
        return cls(**{**stored, "sources": sources})

    def _assembled(self, node: Any, path: KeyPath, source_text: SourceText) -> Any:
        """A node's JSON data, or `ABSENT`. It records the node's flags, sources and confidence on the way."""
        if isinstance(node, Leaf):
            return self._scalar(node, join_pointer(path), source_text)
        if not isinstance(node, Branch):
            return node
        for reason in node.reasons:
            self.flag(join_pointer(path), reason)
        if path and (node.nullable or not node.is_required) and is_empty(node):
            for reason in (why for leaf in leaves_of(node) for why in leaf.reasons if why != ONLY_PLACEHOLDER):
                self.flag(join_pointer(path), reason)  # why its last value was dropped
            return None if node.nullable else ABSENT
        if isinstance(node.children, dict):
            members = {key: self._assembled(child, (*path, key), source_text) for key, child in node.children.items()}
            return {key: value for key, value in members.items() if value is not ABSENT}
        items: list[Any] = []
        for child in node.children:
            is_blank = isinstance(child, Branch) and any(leaves_of(child)) and is_empty(child)
            if not is_blank and (item := self._assembled(child, (*path, str(len(items))), source_text)) is not ABSENT:
                items.append(item)
        return items

    def _scalar(self, leaf: Leaf, pointer: str, source_text: SourceText) -> Any:
        for reason in leaf.reasons:
            self.flag(pointer, reason)
        if leaf.value is ABSENT and not leaf.field.nullable:
            return ABSENT
        self.confidence[pointer] = leaf.confidence
        if leaf.value is ABSENT:
            return None
        if leaf.grounded and leaf.grounded.spans:
            self.sources[pointer] = source_text.sources(leaf.grounded.spans)
        return leaf.value


def is_empty(node: Any) -> bool:
    """Whether the model gave no value anywhere in it."""
    return all(leaf.answer is None for leaf in leaves_of(node))


class Extraction(Reply[T], Generic[T]):
    """The reply of `extract`: a `Reply` whose `parsed` is the record as the schema's type.

    Mappings are keyed by JSON Pointer, where "" is the whole record. Calls return extractions; programs do not
    construct them.

    Attributes:
        data: The record as JSON data, which is always valid under the JSON Schema.
        sources: For each value that was found in the input, a list of `Source`s.
        review: For each value that a person should check, the reason. It is empty when nothing needs a check.
        model: The name of the model that was asked.
        pages: From `extract_each`, the pages that the record is for, such as "3" or "3-4". Otherwise None.
        attachment: From `extract_each`, the file inside a mail, an archive or a PDF that has those pages, or None.
        error: None, except for a page or document of `extract_each` that failed. Then `data` is None, `review` has the
            message, and `parsed` raises.
    """

    def __init__(self, request: Request, record: Record, value: Any, usage: Usage, checks: dict[str, str]) -> None:
        end = End("stop", usage.prompt_tokens, notices=record.notices)
        super().__init__(request, ReplyBuilder([json.dumps(record.data, ensure_ascii=False)], end=end))
        self.record, self.usage, self._value = record, usage, value
        self.data, self.sources, self.review, self.model = record.data, record.sources, record.review, record.model
        self.checks = checks  # the flags that did not come from the type's validators
        self.__dict__["confidence"] = record.confidence
        self.pages, self.attachment = record.pages, record.attachment

    def to_dict(self, with_confidence: bool = False) -> dict[str, Any]:
        """The record as JSON data: a line of `treadle extract`, without its `file`.

        Args:
            with_confidence: Whether to add each value's `confidence`.

        Returns:
            A dict of `data`, `sources`, `review`, `notices` and `model`. A record for a part of a file also has `pages`
                and `attachment`, and one that failed has `error`.
        """
        line = asdict(self.record)
        confidence = {pointer: round(value, 4) for pointer, value in self.record.confidence.items()}
        keys = (*(("pages", "attachment") if self.pages else ()), "data", "sources", "review", "notices", "model")
        line = {key: line[key] for key in keys} | ({"confidence": confidence} if with_confidence else {})
        return line | ({"error": str(self.error)} if self.error else {})


def failed_extraction(request: Request, record: Record, error: TreadleError, usage: Usage) -> Extraction[Any]:
    """Stands for a page or document that gave no record, among those that did."""
    record.flag("", str(error))
    failed: Extraction[Any] = Extraction(request, record, None, usage, {})
    failed.error = OutputError(str(error), "")
    failed.error.__cause__ = error
    return failed


class Extractions(Reply[Any]):
    """The `records` of one input's pages or documents, as the one reply that a bulk job expects of an input."""

    def __init__(self, request: Request, records: Sequence[Extraction[Any]]) -> None:
        super().__init__(request, ReplyBuilder([], end=End("stop", 0)))
        self.records = list(records)
        self.usage = sum((record.usage for record in records), Usage())
        self._other_choices = self.records  # so that their histories, too, let go of the files' bytes
