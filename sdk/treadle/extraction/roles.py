"""What a field stands for, as its key says. Some checks hold only for a bill's total, a party's name or an address."""

import re
from typing import Literal

Role = Literal["total", "party", "address"]

_PARTIES = set("company firm business seller vendor supplier merchant shop store issuer buyer customer".split())
_TOTALS = {"total", "amount", "due", "payable"}
_BESIDE_TOTAL = set("grand final gross to pay price cost sum invoice receipt bill order purchase".split())


def role_of(name: str) -> Role | None:
    """`name` is the keys that lead to the field, joined by dots. A key such as `total_tax` has no role."""
    keys = [set(re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", key).lower())) for key in name.split(".")]
    words, last = set().union(*keys), keys[-1]
    if words & _TOTALS and words <= _TOTALS | _BESIDE_TOTAL:
        return "total"
    if words & _PARTIES and words <= _PARTIES | {"name"}:
        return "party"
    return "address" if "address" in last and last <= _PARTIES | {"address", "postal", "billing", "shipping"} else None
