"""What a page's own text says of the document that it belongs to: its page counter and its number."""

import re
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

from treadle.extraction.sources import one_line

EDGE_LINES = 4  # at the top and at the foot of a page, where a counter is looked for
HEAD_LINES = 25  # where a document's number is looked for
MAX_LINE = 200  # characters of each

# Words that title a bill. They only save a question to the model, which decides in any other language.
_TITLES = (
    "invoice|receipt|credit note|bill|rechnung|quittung|gutschrift|beleg|facture|reçu|avoir|factura|recibo|fatura|"
    "fattura|ricevuta|factuur|faktura|faktúra|factură|faktur|kvitto|lasku|számla|račun|arve|paragon|hóa đơn|"
    "счет|счёт|рахунок|фактура|τιμολόγιο|فاتورة|חשבונית|请求书|請求書|領収書|发票|發票|청구서|영수증|ใบแจ้งหนี้"
)
_CODE = r"(?<![\w./-])(?=[A-Z./_-]*\d)[A-Z\d]+(?:[./_-]+[A-Z\d]+)*(?![\w%]|[,:]\d)"  # as INV-2023/17
_DATE_OR_AMOUNT = re.compile(r"\d\d?([./-])\d\d?\1(\d\d){1,2}|\d{4}([./-])\d\d?\3\d\d?|[\d.]+\.\d\d?|\d|(19|20)\d\d")
_ROW_WITH_AMOUNT = re.compile(r"\|.*\|.*\d[.,]\d\d(?![.,/-]?\d)")  # as in a statement
_NUMBER_SIGN = r"(?i:n[or]?\W?|n[º°]|n[uú]m\w*|id|ref\w*|vat|номер|番号|号码|號碼|번호|số)"  # "No." and its like
# "Page 2 of 3", "Seite 2 von 3", "第2页 共3页" or "2/3". Dates, times and amounts are not.
_COUNTER = re.compile(
    r"(?<![\w.,:/-])([^\W\d]{1,10}[.:]? ?)?(\d{1,4})( ?/ ?| [^\W\d]{1,4} |[页頁][ ,/]*共 ?)(\d{1,4})(?![.,:/-]?\d)"
)


class PageCounter(NamedTuple):
    """Such as "Page 2 of 3"."""

    words: str
    number: int
    total: int


class PageSigns(NamedTuple):
    """What one page prints about the document that it belongs to."""

    counters: frozenset[PageCounter]  # all that look like one; only the neighbouring pages show which is
    number: str | None  # the code after a title such as "Invoice no.", unless the page lists several


def number_pattern(labels: Sequence[str] = ()) -> re.Pattern[str]:
    """Finds a document's number after a known title, or after one of `labels`."""
    titles = "|".join([_TITLES, *map(re.escape, labels)])
    return re.compile(rf"(?i:{titles})(?i:s?-?n[ru]\w*)?(?: \(\w+\))?\W{{0,3}}(?:{_NUMBER_SIGN}\W{{0,3}})?({_CODE})")


def signs_of(text: str, pattern: re.Pattern[str]) -> PageSigns:
    """The counters and the document's number on a page. `pattern` is from `number_pattern`."""
    lines = [line for line in text.split("\n") if line.strip()]
    counters = frozenset(
        PageCounter(f"{(found[1] or '').strip()} {found[3].strip()}".casefold(), int(found[2]), int(found[4]))
        for line in [*lines[:EDGE_LINES], *lines[-EDGE_LINES:]]
        for found in _COUNTER.finditer(_plain(line[-MAX_LINE:]))
        if 0 < int(found[2]) <= int(found[4])
    )
    codes = [
        found[1]
        for line in (
            _plain(line[:MAX_LINE]) for line in lines[:HEAD_LINES] if not _ROW_WITH_AMOUNT.search(line[:MAX_LINE])
        )
        for found in pattern.finditer(line)
        if not (_DATE_OR_AMOUNT.fullmatch(found[1]) or _is_sentence(line[: found.start()]))
    ]
    # A credit note also names the invoice that it corrects, and a statement lists many.
    return PageSigns(counters, codes[0] if 0 < len(set(codes)) <= 2 else None)


def is_printed(code: str, text: str) -> bool:
    return bool(re.search(rf"(?<![A-Z\d]){re.escape(code)}(?![A-Z\d])", unicodedata.normalize("NFKC", text)))


def _plain(line: str) -> str:
    return one_line(unicodedata.normalize("NFKC", line))


def _is_sentence(before: str) -> bool:
    """Whether the words before a title make it a mention of another document, as in "as paid with invoice 12"."""
    words = before.split()
    return bool(words) and words[-1].isalpha() and words[-1].islower()
