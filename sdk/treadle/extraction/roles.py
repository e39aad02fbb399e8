"""What a field stands for, as its key says. Some checks hold only for a bill's total, a name, an address or a code."""

import re
from typing import Literal

Role = Literal["total", "party", "address", "code"]

_BUYERS = {"buyer", "customer"}
_PARTIES = set("company firm business seller vendor supplier merchant shop store issuer".split()) | _BUYERS
_DESTINATIONS = {"billing", "shipping"}
_TOTALS = {"total", "amount", "payable"}  # not "due", which is what remains after a payment
_CODES = {"number", "no", "id", "reference", "code"}
_BESIDE_TOTAL = set("grand final gross to pay price cost sum invoice receipt bill order purchase".split())


def role_of(name: str) -> Role | None:
    """`name` is the keys that lead to the field, joined by dots. A key such as `total_tax` has no role."""
    words, last = _words(name), _words(name.rpartition(".")[2])
    if words & _TOTALS and words <= _TOTALS | _BESIDE_TOTAL:
        return "total"
    if words & _PARTIES and words <= _PARTIES | {"name"}:
        return "party"
    if last & _CODES:
        return "code"
    return "address" if "address" in last and last <= _PARTIES | _DESTINATIONS | {"address", "postal"} else None


def is_buyers(name: str) -> bool:
    """Whether a name's or an address's field is about who buys, and not who sells."""
    return bool(_words(name) & (_BUYERS | _DESTINATIONS | {"client", "recipient", "to"}))


def _words(name: str) -> set[str]:
    return set(re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower()))
