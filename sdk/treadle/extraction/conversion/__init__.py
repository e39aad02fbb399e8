"""Finds printed dates, times, numbers and currencies in a text, and converts them exactly.

`conventions_of` works out how a document writes them. The `find_` functions then read the document, or any short
string that quotes it, under those conventions.
"""

from treadle.extraction.conversion.currencies import find_currencies
from treadle.extraction.conversion.dates import find_dates
from treadle.extraction.conversion.evidence import conventions_of
from treadle.extraction.conversion.locales.conventions import Conventions, check_locale
from treadle.extraction.conversion.numbers import find_numbers
from treadle.extraction.conversion.printed import Printed
from treadle.extraction.conversion.times import find_times

__all__ = [
    "Conventions",
    "Printed",
    "check_locale",
    "conventions_of",
    "find_currencies",
    "find_dates",
    "find_numbers",
    "find_times",
]
