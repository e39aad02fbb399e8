"""The texts of the numbers in a shape. Digit runs are bounded, and no text is let in that rounds to a float outside."""

import math
import sys
from fractions import Fraction
from functools import cache, lru_cache

from treadle_engine.grammar.expressions import expr as x
from treadle_engine.grammar.expressions import patterns
from treadle_engine.grammar.expressions.derive import Derivatives
from treadle_engine.grammar.expressions.expr import EMPTY, NOTHING, Expr
from treadle_engine.grammar.schema.shapes.shape import Bound, Shape, exact

DIGITS = 20  # on each side of the point, unless the bounds need more: any 64-bit integer, and any float's repr
_FLOAT_DIGITS = 15  # a decimal this long survives being read as a float
_MAX_REMAINDERS = 2500
_LAST_PLACE = Fraction(1, 10**DIGITS)
_SMALLEST_FLOAT, _LARGEST_FLOAT = Fraction(1, 10**323), exact(1.7e308)
_DIGIT = x.chars([(48, 57)])
_MINUS, _POINT = x.literal("-"), x.literal(".")
_NOT_WHOLE = patterns.whole(r"-?(0\.0*[1-9]\d*|\d{1,9}\.0{0,5}[1-9]\d*)")
_NEARLY_WHOLE = patterns.whole(r".*\.9{6}.*")


def number_texts(shape: Shape) -> tuple[Expr, bool]:
    """The texts, and whether they all keep to the shape's `step` and `fractional`."""
    return _number_texts(shape.low, shape.high, shape.step, shape.integer, shape.fractional)


@lru_cache(256)
def _number_texts(low: Bound, high: Bound, step: Fraction | None, integer: bool, fractional: bool) -> tuple[Expr, bool]:
    reach = max((abs(int(bound)) for bound, _ in (low, high) if abs(bound) != math.inf), default=0)
    largest = 10 ** max(DIGITS, len(str(reach)) + 1) - 1
    first = -largest if low[0] == -math.inf else math.floor(low[0]) + 1 if low[1] else math.ceil(low[0])
    last = largest if high[0] == math.inf else math.ceil(high[0]) - 1 if high[1] else math.floor(high[0])
    texts = NOTHING
    if not fractional:
        texts = x.alt(_naturals(max(first, 0), last), x.seq(_MINUS, _naturals(max(-last, 1), -first)))
    if not integer:
        start, end = _inward(low, math.inf), _inward(high, -math.inf)
        above = _decimals(max(start, Fraction(0)), end, largest, False)
        texts = x.alt(texts, above, x.seq(_MINUS, _decimals(max(-end, Fraction(0)), -start, largest, True)))
    if texts is NOTHING or not (fractional or (step and not (integer and step.numerator == 1))):
        return texts, True
    narrowed = x.both([texts, _NOT_WHOLE], [_NEARLY_WHOLE]) if fractional else texts
    if step:
        multiples = _multiples(Fraction(step.numerator) if integer else step, len(str(max(last, -first, 1))), integer)
        if multiples is None:
            return narrowed, False
        narrowed = x.both([narrowed, x.seq(x.optional(_MINUS), multiples)])
    if not Derivatives().is_empty(narrowed):
        return narrowed, True
    # There may be such numbers with more digits than a float holds.
    return (NOTHING, True) if integer or (step and reach < 10**6) or low[0] == high[0] else (texts, False)


def _inward(bound: Bound, inside: float) -> Fraction:
    """The bound as a float that is itself allowed."""
    number, shut_out = bound
    if abs(number) == math.inf:
        return _LARGEST_FLOAT if number > 0 else -_LARGEST_FLOAT
    nearest = float(max(-sys.float_info.max, min(sys.float_info.max, number)))
    if (nearest == number and shut_out) or (nearest < number if inside > 0 else nearest > number):
        nearest = math.nextafter(nearest, inside)
    return exact(max(-sys.float_info.max, min(sys.float_info.max, nearest)))


def _decimals(low: Fraction, high: Fraction, largest: int, negative: bool) -> Expr:
    """Texts with a point or an exponent and no sign, for numbers from `low` to `high`."""
    if low > high or (negative and high == 0):
        return NOTHING
    alternatives = [_pointed(low, min(high, largest + 1 - _LAST_PLACE))]
    if high >= _SMALLEST_FLOAT:
        # Scientific notation has one digit from 1 to 9 before the point, so its exponent gives the decade.
        low = max(low, _SMALLEST_FLOAT)
        bottom, top = _decade(low), _decade(high)
        first_whole = bottom + (low > Fraction(10) ** bottom)
        for power in {top, bottom if first_whole > bottom else top}:
            scale = Fraction(10) ** power
            start, end = max(low / scale, Fraction(1)), min(high / scale, 10 - _LAST_PLACE)
            mantissa = x.alt(_pointed(start, end), _naturals(math.ceil(start), math.floor(end)))
            alternatives.append(x.seq(mantissa, _exponent(power, power)))
        alternatives.append(x.seq(patterns.whole(rf"[1-9](\.\d{{1,{DIGITS}}})?"), _exponent(first_whole, top - 1)))
    return x.alt(*alternatives)


def _decade(number: Fraction) -> int:
    power = len(str(number.numerator)) - len(str(number.denominator))
    return power - (number < Fraction(10) ** power)


def _exponent(low: int, high: int) -> Expr:
    zero = x.optional(x.literal("0"))
    up = x.seq(x.optional(x.literal("+")), zero, _naturals(max(low, 0), high))
    return x.seq(x.one_of("eE"), x.alt(up, x.seq(_MINUS, zero, _naturals(max(-high, 1), -low))))


def _pointed(low: Fraction, high: Fraction) -> Expr:
    scale = 10**DIGITS
    first, low_part = divmod(math.ceil(low * scale), scale)
    last, high_part = divmod(math.floor(high * scale), scale)

    def part(minimum: int, maximum: int, start: int, end: int) -> Expr:
        digits = _between(f"{start:0{DIGITS}}", f"{end:0{DIGITS}}", True) if start <= end else NOTHING
        return x.seq(_naturals(minimum, maximum), _POINT, digits)

    if first >= last:
        return part(first, last, low_part, high_part)
    head = part(first, first, low_part, scale - 1) if low_part else NOTHING
    tail = part(last, last, 0, high_part) if high_part < scale - 1 else NOTHING
    return x.alt(head, part(first + (head is not NOTHING), last - (tail is not NOTHING), 0, scale - 1), tail)


def _naturals(low: int, high: int) -> Expr:
    if low > high:
        return NOTHING
    short, long = len(str(low)), len(str(high))
    if short == long:
        return _between(str(low), str(high))
    # Lengths that are wholly inside the range share one repeat.
    head = NOTHING if low == 10 ** (short - 1) else _between(str(low), "9" * short)
    tail = NOTHING if high == 10**long - 1 else _between(str(10 ** (long - 1)), str(high))
    lengths = x.rep(_DIGIT, short - (head is NOTHING), long - 1 - (tail is not NOTHING))
    return x.alt(head, x.seq(x.chars([(49, 57)]), lengths), tail)


def _between(low: str, high: str, may_stop: bool = False) -> Expr:
    """Digit strings from `low` to `high`, which are equally long. With `may_stop`, trailing zeros may be left out."""
    width = len(low)
    if not low.strip("0") and not high.strip("9"):
        return x.rep(_DIGIT, min(width, 1) if may_stop else width, width)
    if not high.strip("0"):
        return x.rep(x.literal("0"), 1 if may_stop else width, width)

    def alternative(first: int, last: int, start: str, end: str) -> Expr:
        if first > last:
            return NOTHING
        rest = _between(start, end, may_stop)
        return x.seq(x.chars([(first, last)]), x.optional(rest) if may_stop and not start.strip("0") else rest)

    first, last, zeros, nines = ord(low[0]), ord(high[0]), "0" * (width - 1), "9" * (width - 1)
    if first == last:
        return alternative(first, last, low[1:], high[1:])
    head = alternative(first, first, low[1:], nines) if low[1:] != zeros else NOTHING
    tail = alternative(last, last, zeros, high[1:]) if high[1:] != nines else NOTHING
    return x.alt(head, alternative(first + (head is not NOTHING), last - (tail is not NOTHING), zeros, nines), tail)


def _multiples(step: Fraction, width: int, integer: bool) -> Expr | None:
    """Unsigned multiples of `step`, read a digit at a time with the remainder as state. None if there are too many."""
    places = next((n for n in range(_FLOAT_DIGITS) if (step * 10**n).denominator == 1), None)
    if places is None:
        return None
    modulus = int(step * 10**places)
    width = width if integer else min(width, _FLOAT_DIGITS - places)
    remainders = (min(modulus // math.gcd(modulus, 10**n), 10 ** (width + places - n)) for n in range(width + places))
    if sum(remainders) > _MAX_REMAINDERS:
        return None
    zeros = x.rep(x.literal("0"), 0, DIGITS)

    @cache
    def rest(left: int, remainder: int) -> Expr:
        """`left` more digits, the last `places` of which follow the point."""
        if left == 0:
            return NOTHING if remainder else zeros if places else EMPTY if integer else x.optional(_POINT, zeros)
        digits: dict[Expr, str] = {}
        for digit in range(10):
            after = rest(left - 1, (remainder + digit * 10 ** (left - 1)) % modulus)
            digits[after] = digits.get(after, "") + str(digit)
        next_digits = x.alt(*(x.seq(x.one_of(group), after) for after, group in digits.items()))
        next_digits = x.seq(_POINT, next_digits) if left == places else next_digits
        return x.optional(next_digits) if left <= places and remainder == 0 else next_digits

    return x.alt(*(rest(length + places, 0) for length in range(1, width + 1)))
