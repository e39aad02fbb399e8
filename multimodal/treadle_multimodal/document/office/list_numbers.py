"""Writes the numbers of list items."""

ROMAN_NUMERALS = dict(
    zip("m cm d cd c xc l xl x ix v iv i".split(), (1000, 900, 500, 400, 100, 90, 50, 40, 10, 9, 5, 4, 1), strict=True)
)
MAX_LETTERED = 3999
BULLET = "-"


def list_number(number: int, style: str) -> str:
    """Returns a number in the style whose first item is "a", "A", "i", "I" or "01", and otherwise in digits."""
    if style not in ("a", "A", "i", "I") or not 0 < number <= MAX_LETTERED:
        return f"{number:02}" if style == "01" else str(number)
    if style.lower() == "a":
        repeats, letter = divmod(number - 1, 26)
        return chr(ord(style) + letter) * (repeats + 1)
    text = ""
    for numeral, value in ROMAN_NUMERALS.items():
        repeats, number = divmod(number, value)
        text += numeral * repeats
    return text.upper() if style == "I" else text
