"""From the model's answer to the values of a record, each grounded in the document and typed as its field demands."""

import dataclasses
import json
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import date, datetime, time
from decimal import Decimal
from typing import Any

from treadle.extraction.grounding.grounder import Grounded, Grounder
from treadle.extraction.prompting.prompts import field_line
from treadle.extraction.schema.fields import Field, ListField, ObjectField, ScalarField, UnionField, UntypedField
from treadle.extraction.schema.pointers import KeyPath
from treadle.extraction.schema.roles import Purpose, Role, is_buyers, purpose_of, role_of
from treadle.extraction.sources import Span
from treadle.structured.validation import json_reader, schema_text

ABSENT: Any = object()  # stands for a value that the document does not give
ONLY_PLACEHOLDER = "no value was found in the document, so this is only a placeholder"
_NOT_GIVEN = re.compile(r"\W*(n/?a|none|null|unknown|not (given|provided|specified|stated|available))?\W*", re.I)
_ANY_TEXT = ScalarField("text", [{"type": "string"}])
_ANY_NUMBER = ScalarField("number", [{"type": "number"}])
_PLACEHOLDERS = ("", 0, "0001-01-01", "00:00:00", "00:00:00Z", "0001-01-01T00:00:00", "0001-01-01T00:00:00Z")


@dataclass
class Leaf:
    """One scalar of the record."""

    answer_path: KeyPath  # in the model's answer, from which empty elements of lists may later be dropped
    field: ScalarField
    is_required: bool
    is_in_list: bool
    answer: Any  # what the model wrote
    value: Any = ABSENT  # JSON data that is valid under the field's schema
    grounded: Grounded | None = None
    confidence: float = 1.0
    is_confirmed: bool = False  # by arithmetic or a second reading, so that low confidence needs no flag
    is_checked: bool = False  # once the model has been asked all that it will be about it
    is_judged: bool = False  # the model worked it out, as a summary, so it need not be printed
    reasons: list[str] = dataclasses.field(default_factory=list)  # why a person should check it

    @property
    def name(self) -> str:
        """The keys that lead to it, joined by dots, without the indices of lists."""
        return ".".join(key for key in self.answer_path if not key.isdecimal()) or "answer"

    @property
    def prompt_line(self) -> str:
        """The field's name and description, as a question to the model gives them."""
        return field_line(self.name, self.field.description)

    @property
    def role(self) -> Role | None:
        return None if self.is_in_list else role_of(self.name, self.field.description)

    @property
    def purpose(self) -> Purpose | None:
        return None if self.is_in_list else purpose_of(self.name, self.field.description, self.field.kind)

    @property
    def is_buyers(self) -> bool:
        return is_buyers(self.name, self.field.description)

    @property
    def names_currency(self) -> bool:
        return bool(re.search("currenc|4217", self.prompt_line, re.I)) and "symbol" not in self.prompt_line

    @property
    def spans(self) -> Sequence[Span]:
        return self.grounded.spans if self.grounded else ()

    @property
    def is_printed(self) -> bool:
        return bool(self.spans)

    @property
    def is_rounded(self) -> bool:
        printed = self.grounded.value if self.grounded else None
        return isinstance(self.value, float) and isinstance(printed, Decimal) and Decimal(repr(self.value)) != printed

    @property
    def is_zone_assumed(self) -> bool:
        printed = self.grounded.value if self.grounded else None
        return isinstance(printed, datetime | time) and not printed.tzinfo and str(self.value).endswith("Z")

    @property
    def may_be_absent(self) -> bool:
        return self.field.nullable or not self.is_required

    def take(self, grounded: Grounded | None) -> None:
        """Set the value to the first spelling of `grounded` that the field's schema allows."""
        self.grounded, self.value = grounded, self._spelt(grounded)

    def drop(self) -> None:
        """Treat the value as one that the model never gave."""
        self.answer = None
        self.take(None)

    def allows(self, grounded: Grounded) -> bool:
        return self._spelt(grounded) is not ABSENT

    def _spelt(self, grounded: Grounded | None) -> Any:
        spellings = _spellings(grounded.value) if grounded else []
        is_code = any(form.keys() & {"pattern", "format"} for form in self.field.forms)
        if grounded and isinstance(grounded.value, str) and not is_code:  # prose is never squeezed to fit a length
            spellings = spellings[:1]
        return next((value for value in spellings if is_valid(self.field, value)), ABSENT)

    def restore(self, answer: Any) -> None:
        """Set the value to what the model wrote, with a flag if that is not what is printed."""
        if self.is_printed and str(self.value).casefold() != str(answer).casefold() and self.value != answer:
            self.reasons.append(f"the model gave {answer!r:.80} for the printed {self.value!r:.80}")
        self.value = self.answer = answer


@dataclass
class Branch:
    """An object or a list of the record. Its children are branches, leaves and None."""

    children: dict[str, Any] | list[Any]
    nullable: bool = False
    is_required: bool = True
    reasons: list[str] = dataclasses.field(default_factory=list)  # why a person should check it


def is_valid(field: ScalarField, value: Any) -> bool:
    try:
        json_reader(schema_text({"anyOf": list(field.forms)}))(json.dumps(value))
    except ValueError:
        return False
    return True


def placeholder(field: ScalarField) -> Any:
    """A value that the schema allows and that nobody would take for a printed one, if there is such."""
    return next((value for value in _PLACEHOLDERS if is_valid(field, value)), ABSENT)


def leaves_of(node: Any) -> Iterator[Leaf]:
    if isinstance(node, Leaf):
        yield node
    elif isinstance(node, Branch):
        for child in node.children.values() if isinstance(node.children, dict) else node.children:
            yield from leaves_of(child)


def parse_answer(field: Field, answer: Any, path: KeyPath = (), is_required: bool = True, in_list: bool = False) -> Any:
    """The answer as branches and leaves. Raises `ValueError` if it does not have the field's shape."""
    if isinstance(field, UnionField):
        fitting = [option for option in field.options if answer is None or _fits(option, answer)]
        # The option with exactly the answer's keys, before one that has further optional keys.
        fitting.sort(key=lambda option: len(option.properties) if isinstance(option, ObjectField) else sys.maxsize)
        field = replace(fitting[0], nullable=field.nullable) if fitting else UntypedField()
    if isinstance(field, UntypedField):
        return _parse_untyped(answer, path, in_list)
    if isinstance(field, ScalarField) and (field.kind == "choice" or not isinstance(answer, dict | list)):
        return Leaf(path, field, is_required, in_list, answer)
    if isinstance(field, ListField) and isinstance(answer, list | None):
        items = [parse_answer(field.item, item, (*path, str(i)), True, True) for i, item in enumerate(answer or ())]
        items = [item for item in items if not _is_blank(item)]
        return Branch(items, field.nullable and answer is None, is_required or answer is not None)
    if isinstance(field, ObjectField) and isinstance(answer, dict | None):
        given = answer or {}
        fields = dict(field.properties) | {
            key: field.values or UntypedField() for key in given if key not in field.properties
        }
        children = {
            key: parse_answer(child, given.get(key), (*path, key), key in field.required, in_list)
            for key, child in fields.items()
            if key in given or key in field.required
        }
        whole = Branch(children, field.nullable, is_required)
        # An object that may be absent, and is, demands none of its fields.
        is_absent = path and (field.nullable or not is_required) and _is_blank(whole)
        return Branch({}, field.nullable, is_required) if is_absent else whole
    raise ValueError(f"/{'/'.join(path)} has the wrong type")


def ground_leaf(leaf: Leaf, grounder: Grounder, near: int = 0) -> None:
    """Looks the leaf's answer up in the document, and gives the leaf the value that is printed there."""
    if leaf.answer is None:
        return
    kind, answer = leaf.field.kind, leaf.answer if isinstance(leaf.answer, str) else json.dumps(leaf.answer)
    is_code = bool(re.fullmatch("[A-Z]{3}", answer))
    if kind == "choice":
        leaf.value = leaf.answer
        if isinstance(leaf.answer, str):
            currency = grounder.currency(answer) if is_code else None
            leaf.grounded = currency if currency and currency.spans else grounder.ground(kind, answer, near)
            if currency and leaf.names_currency and not leaf.is_printed and grounder.printed("currency"):
                leaf.grounded = Grounded(answer, doubt=f"the model chose {answer}, and another currency is printed")
        return
    if kind != "text" and any(leaf.answer in form.get("enum", ()) for form in leaf.field.forms):
        leaf.value, leaf.grounded = leaf.answer, grounder.ground("text", answer, near)  # a word in place of a number
        return
    grounded = grounder.ground(kind, answer, near)
    leaf.take(grounder.trimmed(grounded, leaf.role) if grounded and kind == "text" else grounded)
    may_be_currency = leaf.names_currency or leaf.value is ABSENT or (is_code and not leaf.is_printed)
    currency = grounder.currency(answer) if kind == "text" and may_be_currency else None
    if currency and (leaf.value is ABSENT or is_valid(leaf.field, currency.value)):  # else it wants the symbol
        leaf.take(currency)
    if _NOT_GIVEN.fullmatch(answer) and not (leaf.is_printed and any(map(str.isalnum, answer))):
        if not (leaf.is_printed and leaf.value is not ABSENT and answer.strip() not in "-–—"):
            leaf.drop()
    elif leaf.value is ABSENT and leaf.field is _ANY_NUMBER:
        leaf.value = leaf.answer


def _is_blank(node: Any) -> bool:
    """Whether it is an object or a list whose values are all null."""
    answers = [leaf.answer for leaf in leaves_of(node)] if isinstance(node, Branch) else []
    return bool(answers) and all(answer is None for answer in answers)


def _parse_untyped(answer: Any, path: KeyPath, in_list: bool) -> Any:
    if isinstance(answer, dict):
        return Branch({key: _parse_untyped(item, (*path, key), in_list) for key, item in answer.items()})
    if isinstance(answer, list):
        return Branch([_parse_untyped(item, (*path, str(index)), True) for index, item in enumerate(answer)])
    if answer is None:
        return None
    if isinstance(answer, bool):
        return Leaf(path, ScalarField("choice", [{"type": "boolean"}]), True, in_list, answer)
    if isinstance(answer, str) and re.fullmatch(r"\d{4}-\d\d-\d\d", answer):
        return Leaf(path, ScalarField("date", [{"type": "string"}]), True, in_list, answer)
    if isinstance(answer, str) and re.fullmatch(r"-?(0|[1-9]\d*)\.\d\d?", answer):  # how a Decimal is written
        return Leaf(path, ScalarField("number", [{"type": "string"}]), True, in_list, answer)
    return Leaf(path, _ANY_TEXT if isinstance(answer, str) else _ANY_NUMBER, True, in_list, answer)


def _fits(field: Field, answer: Any) -> bool:
    if isinstance(field, ObjectField):
        if not (isinstance(answer, dict) and field.required <= answer.keys()):
            return False
        if not (field.values or answer.keys() <= field.properties.keys()):
            return False
        choices = {k: f for k, f in field.properties.items() if isinstance(f, ScalarField) and f.kind == "choice"}
        return all(answer.get(key) is None or is_valid(choice, answer[key]) for key, choice in choices.items())
    return isinstance(answer, list) if isinstance(field, ListField) else not isinstance(answer, dict | list)


def _spellings(value: str | Decimal | date | time | datetime) -> list[Any]:
    if isinstance(value, str):
        unspaced = "".join(value.split())
        return [value, unspaced, unspaced.upper(), re.sub(r"[\W_]", "", unspaced).upper()]
    if isinstance(value, Decimal):
        is_whole = value == value.to_integral_value()
        # A float has too few digits for some amounts, which a field that also takes a string then keeps.
        numbers: list[Any] = [int(value)] if is_whole and value.as_tuple().exponent == 0 else []
        exact = [float(value)] if Decimal(repr(float(value))) == value else []
        return [*numbers, *exact, f"{value:f}", *([int(value)] if is_whole else [float(value)])]
    if isinstance(value, datetime | time) and value.tzinfo:
        return [value.isoformat(), value.replace(tzinfo=None).isoformat()]
    return [value.isoformat(), *([f"{value.isoformat()}Z"] if isinstance(value, datetime | time) else [])]
