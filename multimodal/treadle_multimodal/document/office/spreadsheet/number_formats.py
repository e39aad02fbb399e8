"""Shows a cell's value as Excel does, by its number format (ECMA-376, part 1, 18.8.31)."""

import math
import operator
import re
from dataclasses import dataclass
from decimal import ROUND_HALF_UP, Context, Decimal
from fractions import Fraction
from functools import lru_cache

from openpyxl.styles.numbers import BUILTIN_FORMATS

from treadle_multimodal.document.office.spreadsheet.date_formats import DATE_CODE, format_date

MAX_CODE_LENGTH = 255  # as in Excel
PRECISION = Context(prec=1200, rounding=ROUND_HALF_UP)  # room for the largest float with the longest code
TOKEN = re.compile(
    r'"[^"]*"?|[\\_*].|\[[^\]]*\]|general|am/pm|a/p|e[+-]|y+|m+|d+|h+|s+|e+|g+|b+|a{3,}|.', re.IGNORECASE | re.DOTALL
)
CONDITION = re.compile(r"\[(<=|>=|<>|<|>|=)\s*(-?\d+\.?\d*)\]")
COMPARISONS = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "=": operator.eq,
    "<>": operator.ne,
}
PLACEHOLDERS = {"0": "0", "#": "", "?": ""}  # what each shows where the number has no digit
# These built-in dates follow the region of whoever opens the file, so they are written in the order that all can read.
REGIONAL_FORMATS = {
    **dict.fromkeys([14, *range(27, 32), 36, *range(50, 59)], "yyyy-mm-dd"),
    **dict.fromkeys(range(32, 36), "hh:mm:ss"),
    22: "yyyy-mm-dd hh:mm",
}
CORRECTED_FORMATS = {44: '_("$"* #,##0.00_);_("$"* \\(#,##0.00\\);_("$"* "-"??_);_(@_)', 47: "mm:ss.0"}


@dataclass(frozen=True, slots=True)
class _Section:
    """One of the parts of a format that semicolons separate."""

    tokens: tuple[str, ...]
    condition: tuple[str, float] | None
    is_date: bool


def format_code(number: int, stored: str | None) -> str:
    """The code of a workbook's numbered format: the one that the file stores, or else the built-in one."""
    return (
        stored
        or REGIONAL_FORMATS.get(number)
        or CORRECTED_FORMATS.get(number)
        or BUILTIN_FORMATS.get(number, "General")
    )


def format_value(value: float | str, code: str, is_1904: bool = False) -> str:
    """Returns the text that Excel shows in a wide enough cell. `is_1904` says that day 0 is 1 January 1904."""
    if isinstance(value, bool):
        return str(value).upper()
    sections = _sections(code if len(code) <= MAX_CODE_LENGTH else "General")
    if isinstance(value, str):
        tokens = sections[-1].tokens
        if len(sections) == 4 and not tokens:  # as in ";;;"
            return ""
        if tokens.count("@") != 1 or sections[-1].is_date:
            return value
        return "".join(value if token == "@" else _literal(token) for token in tokens)
    if not math.isfinite(value):
        return "#NUM!"
    section, shows_sign = _choose(sections, value)
    if section.is_date:
        return format_date(value, section.tokens, is_1904, _literal) or _general(Decimal(f"{value:.15g}"))
    number = Decimal(value if isinstance(value, int) else f"{value:.15g}")  # Excel rounds from 15 digits
    text = _format_number(abs(number), section.tokens).strip()
    return f"-{text}" if shows_sign and value < 0 and re.search("[1-9]", text) else text


@lru_cache(maxsize=1024)
def _sections(code: str) -> list[_Section]:
    groups: list[list[str]] = [[]]
    for token in TOKEN.findall(code or "General"):
        if token == ";":
            groups.append([])
        else:
            groups[-1].append(token)
    sections = []
    for tokens in groups:
        condition = next(filter(None, map(CONDITION.fullmatch, tokens)), None)
        is_date = any(map(DATE_CODE.fullmatch, tokens)) and "#" not in tokens
        sections.append(_Section(tuple(tokens), (condition[1], float(condition[2])) if condition else None, is_date))
    return sections


def _choose(sections: list[_Section], value: float) -> tuple[_Section, bool]:
    """The section for a number, and whether a minus sign goes before it. One for negative numbers has its own."""
    if len(sections) > 1 and "@" in sections[-1].tokens:
        sections = sections[:-1]
    defaults = [(">" if len(sections) > 2 else ">=", 0.0), ("<", 0.0)]
    for section, default in zip(sections, defaults, strict=False):
        if section is sections[-1] and not section.condition and (len(sections) == 1 or sections[0].condition):
            return section, True
        comparison, bound = section.condition or default
        if COMPARISONS[comparison](value, bound):
            is_for_negatives = comparison in ("<", "<=", "=") and bound <= 0
            # Text has no colours, so a number that only red marks as negative keeps its sign.
            return section, not is_for_negatives or (section is not sections[0] and _look_alike(section, sections[0]))
    return (sections[2] if len(sections) > 2 else _sections("General")[0]), True


def _look_alike(first: _Section, second: _Section) -> bool:
    return "".join(map(_literal, first.tokens)).strip() == "".join(map(_literal, second.tokens)).strip()


def _format_number(number: Decimal, tokens: tuple[str, ...]) -> str:
    if not any(token in PLACEHOLDERS for token in tokens):
        return "".join(_general(number) if t.lower() in ("general", "@") else _literal(t) for t in tokens)
    number = number.scaleb(2 * tokens.count("%"))
    for index, token in enumerate(tokens):
        if token.lower() in ("e+", "e-"):
            return _scientific(number, tokens[:index], token, tokens[index + 1 :])
        if token == "/" and index and tokens[index - 1] in PLACEHOLDERS and "?" in tokens:
            return _fraction(number, tokens[:index], tokens[index + 1 :])
    return _fixed(number, tokens)


def _fixed(number: Decimal, tokens: tuple[str, ...]) -> str:
    shape = "".join("0" if token in PLACEHOLDERS else token if token in ".," else " " for token in tokens)
    scaling = sum(map(len, re.findall(r"(?<=0),+(?![0,])", shape)))  # each comma after the digits divides by 1,000
    point = tokens.index(".") if "." in tokens else len(tokens)
    places = shape[point:].count("0")
    rounded = number.scaleb(-3 * scaling).quantize(Decimal(1).scaleb(-places), context=PRECISION)
    whole, _, decimals = f"{rounded:f}".partition(".")
    digits = iter(decimals.rstrip("0"))
    after = [next(digits, PLACEHOLDERS[t]) if t in PLACEHOLDERS else _literal(t) for t in tokens[point:] if t != ","]
    return _whole(whole.lstrip("0"), tokens[:point], bool(re.search("0,+0", shape[:point]))) + "".join(after)


def _whole(digits: str, tokens: tuple[str, ...], is_grouped: bool = False) -> str:
    """Fills the placeholders from the right. The first one takes all the digits that are left."""
    slots = [index for index, token in enumerate(tokens) if token in PLACEHOLDERS]
    pieces = ["" if token in PLACEHOLDERS or token == "," else _literal(token) for token in tokens]
    if not slots:
        return "".join(pieces) + digits
    padded = next((len(slots) - place for place, index in enumerate(slots) if tokens[index] == "0"), 0)
    for place, digit in enumerate(reversed(digits.zfill(padded))):
        slot = slots[max(len(slots) - 1 - place, 0)]
        pieces[slot] = digit + ("," if is_grouped and place and not place % 3 else "") + pieces[slot]
    return "".join(pieces)


def _scientific(number: Decimal, mantissa: tuple[str, ...], mark: str, exponent: tuple[str, ...]) -> str:
    point = mantissa.index(".") if "." in mantissa else len(mantissa)
    step = max(sum(token in PLACEHOLDERS for token in mantissa[:point]), 1)
    places = sum(token in PLACEHOLDERS for token in mantissa[point:])
    power = number.adjusted() // step * step if number else 0
    if number.scaleb(-power).quantize(Decimal(1).scaleb(-places), context=PRECISION) >= 10**step:
        power += step
    sign = "-" if power < 0 else mark[1].strip("-")
    return _fixed(number.scaleb(-power), mantissa) + mark[0] + sign + _whole(str(abs(power)), exponent)


def _fraction(number: Decimal, before: tuple[str, ...], after: tuple[str, ...]) -> str:
    start = len(before)
    while start and before[start - 1] in PLACEHOLDERS:
        start -= 1
    end = next((index for index, t in enumerate(after) if not (t in PLACEHOLDERS or t.isdecimal())), len(after))
    if (written := "".join(after[:end])).isdecimal() and int(written):
        numerator, denominator = int((number * int(written)).to_integral_value(ROUND_HALF_UP)), int(written)
    else:
        numerator, denominator = Fraction(number).limit_denominator(max(10**end - 1, 1)).as_integer_ratio()
    suffix = "".join(map(_literal, after[end:]))
    if not any(token in PLACEHOLDERS for token in before[:start]):
        return f"{_whole('', before[:start])}{numerator}/{denominator}{suffix}"
    whole, numerator = divmod(numerator, denominator)
    text = _whole(str(whole) if whole or not numerator else "", before[:start])
    return text + (f"{numerator}/{denominator}" if numerator else "") + suffix


def _general(number: Decimal) -> str:
    """Ten significant digits as in Excel, but a long number keeps its whole part and its cents."""
    if number and not -10 < number.adjusted() < 21:
        return f"{float(number):.6G}"
    places = max(9 - max(number.adjusted(), 0), 2)
    return f"{number.quantize(Decimal(1).scaleb(-places), context=PRECISION):f}".rstrip("0").rstrip(".")


def _literal(token: str) -> str:
    if token.startswith("[$"):  # a currency, then a locale
        return token[2:-1].partition("-")[0]
    if token[0] in "[_*":  # a colour or a condition, or padding
        return ""
    return token.strip('"') if token[0] == '"' else token.removeprefix("\\")
