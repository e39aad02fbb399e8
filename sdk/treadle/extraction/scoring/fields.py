"""Compares one record with its label, and pairs the elements of their lists."""

import json
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from treadle.extraction.schema.pointers import KeyPath
from treadle.extraction.scoring.values import ValueMatcher, is_absent, is_choice

ANY_INDEX = "*"  # stands for a list's indices in a field's pointer
MAX_DRIFT = 50  # places by which an imperfect element may be away from its label


class ComparedValue(NamedTuple):
    """One value of a record beside its label."""

    field: KeyPath  # with ANY_INDEX
    path: KeyPath  # in the record; the list's own, for an element that is missing
    value: Any
    label: Any
    is_right: bool


def compare(
    matcher: ValueMatcher, value: Any, label: Any, field: KeyPath = (), path: KeyPath = ()
) -> Iterator[ComparedValue]:
    """Each value that the label has, and each value of an element that it lacks. Keys that it omits are not scored."""
    if isinstance(value, list) and isinstance(label, dict) and not is_choice(label):
        label = [] if all(map(is_absent, label.values())) else [label]  # a table with one row for each file
    if isinstance(label, list) and (isinstance(value, list) or is_absent(value)) and (label or value):
        yield from _compare_lists(matcher, value if isinstance(value, list) else [], label, field, path)
    elif isinstance(label, dict) and label and not is_choice(label):
        members = value if isinstance(value, dict) else {}
        by_lower_case = {key.lower(): key for key in members if key not in label}  # as a table's header may be typed
        for name, child in label.items():
            key = name if name in members else by_lower_case.get(name.lower()) or name
            yield from compare(matcher, members.get(key), child, (*field, key), (*path, key))
    elif isinstance(value, dict | list) and value and is_absent(label):
        yield from compare(matcher, value, [] if isinstance(value, list) else dict.fromkeys(value), field, path)
    elif isinstance(label, list) and label:
        raise ValueError("the label is a list, or has several rows, where the record has no list")
    elif not (value == label == []):
        yield ComparedValue(field, path, value, label, matcher.matches(value, label))


def _compare_lists(
    matcher: ValueMatcher, values: Sequence[Any], labels: Sequence[Any], field: KeyPath, path: KeyPath
) -> Iterator[ComparedValue]:
    field, paired = (*field, ANY_INDEX), _pairs(matcher, values, labels)
    for position, label in enumerate(labels):
        if (index := paired.get(position)) is None:
            missing = compare(matcher, None, label, field)
            yield from (compared._replace(path=path) for compared in missing if not compared.is_right)
        else:
            yield from compare(matcher, values[index], label, field, (*path, str(index)))
    labelled_keys = {key: None for label in labels if isinstance(label, dict) for key in label}
    for index in sorted(set(range(len(values))) - set(paired.values())):
        extra = compare(matcher, values[index], labelled_keys or None, field, (*path, str(index)))
        yield from (compared for compared in extra if not compared.is_right)


def _count_right(matcher: ValueMatcher, value: Any, label: Any) -> int:
    return sum(compared.is_right for compared in compare(matcher, value, label))


def _pairs(matcher: ValueMatcher, values: Sequence[Any], labels: Sequence[Any]) -> dict[int, int]:
    """The index of each label's element, so that one missing element does not make all later ones wrong."""
    by_content: defaultdict[str, deque[int]] = defaultdict(deque)
    for index, value in enumerate(values):
        by_content[json.dumps(value, sort_keys=True)].append(index)
    paired = {}
    for position, label in enumerate(labels):
        if same := by_content[json.dumps(label, sort_keys=True)]:
            paired[position] = same.popleft()
    free = dict.fromkeys(sorted(index for indices in by_content.values() for index in indices))
    indices, positions = list(free), [position for position in range(len(labels)) if position not in paired]
    candidates = [
        (-_count_right(matcher, values[index], labels[position]), abs(index - position), position, index)
        for rank, position in enumerate(positions)
        for index in indices[max(rank - MAX_DRIFT, 0) : rank + MAX_DRIFT + 1]
    ]
    for _, _, position, index in sorted(candidates):
        if position not in paired and index in free:
            paired[position] = index
            del free[index]
    return paired
