"""The lists of an answer that hold line items, and the parts of their elements."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from treadle.extraction.checks.line_items import line_totals
from treadle.extraction.schema.fields import Field, ListField, ObjectField
from treadle.extraction.schema.pointers import KeyPath
from treadle.extraction.schema.roles import is_line_name
from treadle.extraction.sources import Span
from treadle.extraction.values import Branch, Leaf, leaves_of

_ARTICLE_NUMBER = re.compile(r"[^\W\d_]{0,2}\d[\d./ -]{3,}")


class ItemList(NamedTuple):
    """A list whose every element has one line's total."""

    path: KeyPath
    field: ListField
    node: Branch

    @property
    def key(self) -> str:
        return self.path[-1] if self.path else "items"

    @property
    def elements(self) -> list[Any]:
        return list(self.node.children)

    @property
    def totals(self) -> list[Leaf]:
        return [leaf for element in self.elements for leaf in line_totals(element)]


def item_lists(field: Field, node: Any, path: KeyPath = ()) -> Iterator[ItemList]:
    """The lists of line items in an answer, other than those inside another list."""
    if isinstance(field, ListField) and isinstance(field.item, ObjectField):
        if len((items := ItemList(path, field, node)).totals) == len(node.children) > 0:
            yield items
    elif isinstance(field, ObjectField):
        for key in filter(node.children.__contains__, field.properties):
            yield from item_lists(field.properties[key], node.children[key], (*path, key))


def name_of(element: Any) -> str:
    """What a line item is called: the longest of its printed names."""
    return max((leaf.answer for leaf in _names(element)), key=len, default="")


def place_of(element: Any) -> Span | None:
    """Where an element's name is printed, or else its total."""
    leaves = [*sorted(_names(element), key=lambda leaf: -len(leaf.answer)), *line_totals(element)]
    return next((leaf.spans[0] for leaf in leaves if leaf.is_printed), None)


def code_for_name(element: Any) -> Leaf | None:
    """Where a name has a line of its own, a model often gives the article's number for it."""
    names = _names(element)
    return names[-1] if names and all(_ARTICLE_NUMBER.fullmatch(leaf.answer) for leaf in names) else None


def _names(element: Any) -> list[Leaf]:
    texts = (leaf for leaf in leaves_of(element) if leaf.field.kind == "text" and leaf.is_printed)
    return [leaf for leaf in texts if is_line_name(leaf.answer_path[-1], leaf.field.description)]
