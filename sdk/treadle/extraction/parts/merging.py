"""Merges the answers for a document's parts, field by field."""

import json
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from treadle.concurrency.flow import Task, in_thread
from treadle.extraction.checks.checker import MIN_CONFIDENCE, ValueChecker
from treadle.extraction.grounding.grounder import Grounder
from treadle.extraction.grounding.text_search import letters
from treadle.extraction.parts.cutting import estimate_tokens
from treadle.extraction.parts.lists import PartAnswer, merge_lists
from treadle.extraction.prompting import prompts
from treadle.extraction.prompting.asking import Asker
from treadle.extraction.record import is_empty
from treadle.extraction.schema.fields import Field, ListField, ObjectField, UnionField
from treadle.extraction.sources import Span, one_line
from treadle.extraction.values import ABSENT, Branch, Leaf
from treadle_types.errors import ContextLengthError

MAX_RIVALS = 6  # values of one field that the model chooses among, and that a flag names
RIVAL_CONTEXT = 150  # characters that the model is shown on each side of each
MAX_COPIED = 40  # characters of a printed value that is surely no summary
DIFFERENT_VALUES = "the document gives different values"


class PartMerger:
    """Merges parts' answers. `grounder` is for the whole text; the model is shown at most `size` tokens."""

    def __init__(self, asker: Asker, grounder: Grounder, checker: ValueChecker, size: int) -> None:
        self._asker, self._grounder, self._checker, self._size = asker, grounder, checker, size
        self._source_text = grounder.source_text

    def merge(self, field: Field | None, found: Sequence[PartAnswer]) -> Task[Any]:
        """One node from each part's. `field` is None where the schema does not say what the node is."""
        is_union = isinstance(field, UnionField)
        shapes = Counter(_shape(part.node, is_union) for part in found if not is_empty(part.node))
        shape = max(shapes, key=shapes.__getitem__, default=_shape(found[0].node, is_union))
        found = [part for part in found if _shape(part.node, is_union) == shape]
        node = found[0].node
        if isinstance(node, Leaf):
            node = yield from self._scalar([part.node for part in found])
        elif isinstance(node, Branch) and isinstance(node.children, list):
            listed = field if isinstance(field, ListField) else None
            node = yield from in_thread(merge_lists, listed, found, self._source_text, self._asker.notices)
        elif isinstance(node, Branch):
            node = replace(node, children=(yield from self._members(field, found)))
        if len(shapes) > 1:
            node.reasons.append("parts of the document gave values of another kind, which were left out")
        return node

    def _members(self, field: Field | None, found: Sequence[PartAnswer]) -> Task[dict[str, Any]]:
        by_key = defaultdict(list)
        for node, body in found:
            for key, child in node.children.items():
                by_key[key].append(PartAnswer(child, body))
        members = {}
        for key, children in by_key.items():
            child = field.properties.get(key, field.values) if isinstance(field, ObjectField) else None
            members[key] = yield from self.merge(child, children)
        return members

    def _scalar(self, leaves: Sequence[Leaf]) -> Task[Leaf]:
        """The value of the parts that have one. If none has, a leaf that is still to be checked."""
        given = [leaf for leaf in leaves if leaf.is_checked and leaf.answer is not None]
        valid = [leaf for leaf in given if leaf.value is not ABSENT]
        if not valid:
            return (given or [leaf for leaf in leaves if leaf.answer is not None] or leaves)[0]
        printed = [leaf for leaf in valid if leaf.is_printed]
        if valid[0].field.kind == "choice":
            return _chosen(printed if printed and valid[0].names_currency else valid)
        rivals = _by_value(printed)
        if valid[0].field.kind == "number" and valid[0].role != "total":  # a count may be printed by chance
            may_be_judged = len(rivals) > 1 or len(printed) < len(valid)
        else:  # a summary may quote a sentence, but a short printed value was copied, whatever other parts gave
            may_be_judged = len(printed) < len(valid) and all(len(str(leaf.value)) > MAX_COPIED for leaf in printed)
        if may_be_judged and (yield from self._checker.is_judged(valid[0])):
            return (yield from self._judged(valid))
        return (yield from self._printed(rivals)) if printed else valid[0]

    def _printed(self, rivals: list[Leaf]) -> Task[Leaf]:
        """One of the different values that are printed, with a flag that names the others."""
        # A model that is asked for what a part does not have may offer something else, and is then unsure.
        rivals = [leaf for leaf in rivals if leaf.confidence >= MIN_CONFIDENCE or leaf.is_confirmed] or rivals
        if len(rivals) == 1:
            return rivals[0]
        if rivals[0].role == "total":  # those before the last are carried forward
            rivals.sort(key=lambda leaf: -leaf.spans[0].start)
        named = rivals[:MAX_RIVALS]
        chosen = (yield from self._choose(named)) or named[0]
        places = [f'"{self._quotation(leaf)}"{self._source_text.place(leaf.spans[0])}' for leaf in named]
        rest = f", and {len(rivals) - len(named)} more" if len(rivals) > len(named) else ""
        chosen.reasons.append(f"{DIFFERENT_VALUES}: {', '.join(places)}{rest}")
        return chosen

    def _choose(self, rivals: Sequence[Leaf]) -> Task[Leaf | None]:
        """Shows the model the values side by side, which no part did."""
        if self._checker.can_ask:
            spans = sorted(leaf.spans[0] for leaf in rivals)
            around = [Span(max(start - RIVAL_CONTEXT, 0), end + RIVAL_CONTEXT) for start, end in spans]
            asker = self._asker.about([prompts.tagged_document(self._source_text.shown(around, "\n…\n"))])
            quotations = {self._quotation(leaf): leaf for leaf in rivals}
            with suppress(ContextLengthError):
                question = prompts.quotation_question(rivals[0].prompt_line)
                if quoted := (yield from asker.one_field(question, "line", {"enum": list(quotations)})):
                    return quotations[quoted[0]]
        return None

    def _quotation(self, leaf: Leaf) -> str:
        assert leaf.grounded
        return one_line(self._grounder.quotation(leaf.grounded))[:140]

    def _judged(self, leaves: Sequence[Leaf]) -> Task[Leaf]:
        """A summary or a count of the whole, which the model makes from those of the parts."""
        leaf = replace(leaves[0], grounded=None, is_judged=True, reasons=[])
        values = [of_part.value for of_part in leaves]
        if leaf.field.kind == "number" and len(values) > 1:
            leaf.reasons.append(f"it was worked out from what the parts of the document gave: {_listed(values)}")
        else:
            values = list(dict.fromkeys(values))
        while len(values) > 1:
            groups, values = _grouped(values, self._size), []
            for group in groups:
                values.append(group[0] if len(group) == 1 else (yield from self._combine(leaf, group)))
        leaf.answer = leaf.value = values[0]
        return leaf

    def _combine(self, leaf: Leaf, values: Sequence[Any]) -> Task[Any]:
        notes = "\n".join(f"Part {number}: {value}" for number, value in enumerate(values, 1))
        asker, schema = self._asker.about([prompts.tagged_document(notes)]), {"anyOf": list(leaf.field.forms)}
        with suppress(ContextLengthError):
            if given := (yield from asker.one_field(prompts.whole_question(leaf.prompt_line), leaf.name, schema)):
                return given[0]
        leaf.reasons[:] = ["it covers only some of the document, as the answers for its parts could not be combined"]
        return values[0]


def _shape(node: Any, with_keys: bool) -> Any:
    """Equal for nodes that can be merged. The options of a union differ in their keys."""
    if not isinstance(node, Branch):
        return type(node)
    return frozenset(node.children) if with_keys and isinstance(node.children, dict) else type(node.children)


def _by_value(leaves: Sequence[Leaf]) -> list[Leaf]:
    """The best reading of each different value, the most frequent first."""
    groups = defaultdict(list)
    for leaf in leaves:
        groups[letters(str(leaf.value)) if leaf.field.kind == "text" else leaf.value].append(leaf)
    ranked = sorted(groups.values(), key=lambda group: -len(group))
    best = [max(group, key=lambda leaf: (not leaf.reasons, round(leaf.confidence, 1))) for group in ranked]
    full = best[0] if best else None
    for leaf in best[1:MAX_RIVALS]:
        full = leaf if full and _is_short_for(full, leaf) else full
    return [leaf for leaf in best if not (full and _is_short_for(leaf, full))]


def _is_short_for(short: Leaf, full: Leaf) -> bool:
    """As "Acme" is for "Acme Trading Ltd". A code is never short for another."""
    name = str(short.value).casefold()
    return short.role == "party" and str(full.value).casefold().startswith(name + " ")


def _chosen(leaves: Sequence[Leaf]) -> Leaf:
    """The commonest choice, or true if any part says so, since what one part shows the others need not."""
    counts = Counter(json.dumps(leaf.value, ensure_ascii=False) for leaf in leaves)
    best = "true" if counts.keys() == {"true", "false"} else max(counts, key=counts.__getitem__)
    agreeing = [leaf for leaf in leaves if json.dumps(leaf.value, ensure_ascii=False) == best]
    chosen = max(agreeing, key=lambda leaf: leaf.confidence)
    if len(counts) > 1:
        tally = [f"{value} in {count}" for value, count in counts.most_common()]
        chosen.reasons.append(f"the parts of the document gave different values: {_listed(tally)}")
    return chosen


def _grouped(values: Sequence[Any], size: int) -> list[list[Any]]:
    """Runs of values that have about `size` tokens, and two values at least."""
    groups: list[list[Any]] = [[]]
    tokens = 0
    for value in values:
        added = estimate_tokens(f"Part 00: {value}")
        if tokens + added > size and len(groups[-1]) > 1:
            groups.append([])
            tokens = 0
        groups[-1].append(value)
        tokens += added
    return groups


def _listed(values: Sequence[Any]) -> str:
    return ", ".join(map(str, values[:MAX_RIVALS])) + (", …" if len(values) > MAX_RIVALS else "")
