"""What a field stands for, by its key and description. Some checks are only for a total, name, address or code."""

import re
from typing import Literal

Role = Literal["total", "party", "address", "code"]
Purpose = Literal["tax", "discount", "shipping", "tip", "due", "delivery", "vat", "order", "customer"]

_BUYERS = {"buyer", "customer"}
_PARTIES = set("company firm business seller vendor supplier merchant shop store issuer".split()) | _BUYERS
_DESTINATIONS = {"billing", "shipping"}
_TOTALS = {"total", "amount", "payable"}  # not "due", which is what remains after a payment
_CODES = {"number", "no", "id", "reference", "code"}
_BESIDE_TOTAL = set("grand final gross to pay price cost sum invoice receipt bill order purchase".split())
_LINE_TOTALS = {"amount", "total", "subtotal", "sum"}
_NO_LINE_TOTAL = set("unit each per single quantity count number many much pieces weight tax vat discount".split())
_LINE_ITEMS = set(
    "item items line lines row rows product products goods article articles position positions purchases service "
    "services entry entries".split()
)
_BESIDE_LINE_ITEMS = set(
    "a an the all each every one single individual per for of on in from and or list listed table bill invoice receipt "
    "order document that was were purchased bought sold billed ordered".split()
)
_CONTACTS = set("phone telephone tel fax email web website url registration tax vat".split())
_OTHER_MEANINGS: dict[Role, set[str]] = {  # words by which a description asks for something else
    "total": set(
        "cash tender tendered handed given gave received change tax taxes vat gst net subtotal sub tip gratuity "
        "discount deposit fee shipping balance remaining outstanding refund unit quantity count".split()
    ),
    "party": _CONTACTS | {"number", "id", "code", "address"},
    "address": _CONTACTS | {"ip", "wallet"},
    "code": {"label", "line"},
}
_MEANS_TOTAL = {"total", "amount", "payable", "due", "pay", "sum", "price", "cost", "charged", "owed"}
_ADDITION = r"\b(?:including|includes?|incl|with|plus)\b"
# Words of a description that do not name its value: "not the cash", "tax included", the "tax" of "tax invoice".
_NOT_ASKED_FOR = re.compile(
    r"\b(?:not|never|rather than|instead of)\b[^.;]*|\b\w+[ -]inclu(?:ded|sive)\b"
    r"|\b(?:tax|cash)(?= (?:invoice|receipt|bill))"
)
# Where the qualifications of a description begin.
_END_OF_SUBJECT = re.compile(
    rf"[,.;:(]|{_ADDITION}|\b(?:inclusive|after|before|without|excluding|excl|above|below|under|near|(?:on|of|from) "
    r"(?:the|this) (?:\w+ )?(?:receipt|invoice|bill))\b"
)
_NET = re.compile(r"\b(?:before|without|excluding|excl|ex|pre|not including)\W+(?:\w+ )?(?:tax|vat|gst|tip|discount)")
PURPOSES: dict[str, dict[Purpose, set[str]]] = {  # by the kind of field
    "number": {
        "tax": {"tax", "taxes", "vat", "gst"},
        "discount": {"discount", "discounts"},
        "shipping": {"shipping", "freight", "postage", "delivery"},
        "tip": {"tip", "gratuity"},
    },
    "date": {"due": {"due"}, "delivery": {"delivery", "delivered"}},
}
# The words of which a key has one, and the others that it may have.
_CODE_PURPOSES: dict[Purpose, tuple[set[str], set[str]]] = {
    "vat": ({"vat", "gst", "tax"}, _PARTIES | {"client", "registration", "reg", "identification"}),
    "order": ({"order", "po"}, _BUYERS | {"purchase"}),
    "customer": ({"customer", "client"}, {"account"}),
}
_OTHER_CODES = set("invoice receipt bill phone telephone mobile email card rate category line item position".split())
_BESIDE_PURPOSE = set("amount total sum value cost costs fee charge charges sales date day on payment".split())
# In a key or a description that asks for a rate, a count, or one of several.
_NOT_WHOLE = re.compile(
    r"%|\d|\b(?:rates?|percent\w*|number|id|code|days|per|each|only|first|last|reduced|state|city|local|early|"
    r"withh\w+|income|import)\b"
)


def role_of(name: str, description: str) -> Role | None:
    """`name` is the keys that lead to the field, joined by dots. The description can take a role away, not give one."""
    role, subject = _role_of_key(name), _words(_subject(description))
    if role is None or _words(description) <= _words(name):
        return role
    if role == "total":
        is_vague = "total" not in _words(name) and not subject & _MEANS_TOTAL
        if is_vague or _NET.search(re.sub(r"\bnot (?!including)[^.;]*", "", description.lower())):
            return None
    else:  # what the role would cut off may be asked for
        subject |= _words(" ".join(re.findall(f"{_ADDITION}[^.;]*", _NOT_ASKED_FOR.sub("", description.lower()))))
    return None if subject & _OTHER_MEANINGS[role] else role


def purpose_of(name: str, description: str, kind: str) -> Purpose | None:
    """What an amount, a date or a code is for, among those that many documents lack. `name` is as for `role_of`."""
    if kind == "text":
        return None if _words(_subject(description)) & _OTHER_CODES else _purpose_of_code(name)
    words = _words(name) - _BESIDE_PURPOSE
    if not words & _words(name.rpartition(".")[2]):  # several fields may lie under "shipping"
        return None
    if _NOT_WHOLE.search(_NOT_ASKED_FOR.sub("", f"{name} {description}".lower())):
        return None
    return next((purpose for purpose, names in PURPOSES.get(kind, {}).items() if words <= names), None)


def is_line_total(key: str, description: str) -> bool:
    """Whether a field of a list's element is the total of its line."""
    words = _words(key)
    is_total = bool(words & _LINE_TOTALS) and words <= _LINE_TOTALS | {"line", "item", "net", "price"}
    return is_total and not _words(_subject(description)) & _NO_LINE_TOTAL


def is_line_name(key: str, description: str) -> bool:
    """Whether a field of a list's element names what was bought."""
    is_name = bool(_words(key)) and _words(key) <= {"name", "description", "title", "item", "product", "service"}
    return is_name and not _words(_subject(description)) & (_CODES | {"sku", "barcode", "identifier"})


def is_every_line_item(*key_and_descriptions: str) -> bool:
    """Whether a list is that of a bill's rows, with no word that could ask for some of them, or for more."""
    return _words(" ".join(key_and_descriptions)) <= _LINE_ITEMS | _BESIDE_LINE_ITEMS


def _subject(description: str) -> str:
    """What a description asks for, without its qualifications: "the total" in "The total, with tax"."""
    return _END_OF_SUBJECT.split(_NOT_ASKED_FOR.sub("", description.lower()))[0]


def _purpose_of_code(name: str) -> Purpose | None:
    words, numbers = _words(name), {"number", "num", "no", "nr", "id"}
    if not (_words(name.rpartition(".")[2]) & numbers or words in ({"purchase", "order"}, {"po"})):
        return None
    purposes = _CODE_PURPOSES.items()
    fitting = (purpose for purpose, (main, others) in purposes if words & main and words <= main | others | numbers)
    return next(fitting, None)


def _role_of_key(name: str) -> Role | None:
    """A key such as `total_tax` has no role."""
    words, last = _words(name), _words(name.rpartition(".")[2])
    if words & _TOTALS and words <= _TOTALS | _BESIDE_TOTAL:
        return "total"
    if words & _PARTIES and words <= _PARTIES | {"name"}:
        return "party"
    if last & _CODES:
        return "code"
    return "address" if "address" in last and last <= _PARTIES | _DESTINATIONS | {"address", "postal"} else None


def is_buyers(name: str, description: str) -> bool:
    """Whether a name's or an address's field is about who buys, and not who sells."""
    words = _words(name) | _words(_subject(description).partition(" to ")[0])
    return bool(words & (_BUYERS | _DESTINATIONS | {"client", "recipient", "to"}))


def _words(name: str) -> set[str]:
    return set(re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower()))
