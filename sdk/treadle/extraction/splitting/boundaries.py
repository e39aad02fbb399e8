"""Finds where one document of a file ends and the next begins."""

import re
from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

from treadle.concurrency.flow import Task, in_thread
from treadle.cores.reading import PageText
from treadle.extraction.prompting.asking import Asker
from treadle.extraction.sources import page_name
from treadle.extraction.splitting.signs import PageSigns, is_printed, number_pattern, signs_of

# Of a new document, by the model. Small models lean a little towards "new" where a letterhead is repeated.
MIN_PROBABILITY, UNSURE = 0.6, (0.35, 0.7)
PROSE_LINE = 40  # characters
_FIGURE = re.compile(r"\d[.,/-]\d\d")  # a part of an amount or a date


class PageGroup(NamedTuple):
    """The pages of one record, and the reasons for a person to check where it begins and ends."""

    pages: list[PageText]
    doubts: list[str]


def find_documents(pages: Sequence[PageText], asker: Asker) -> Task[list[PageGroup]]:
    """The pages of each document. The model is asked only about those whose own text does not decide."""
    finder = yield from in_thread(_BoundaryFinder, pages, ())
    documents: list[PageGroup] = []
    for index, page in enumerate(pages):
        doubts = []
        if not documents or page.attachment != pages[index - 1].attachment:
            begins: bool | None = True
        elif (begins := finder.begins_document(index)) is None:
            first, previous = finder.first_and_last
            probability = yield from asker.begins_document(first.text, previous.text, page.text)
            begins = probability >= MIN_PROBABILITY
            if UNSURE[0] < probability < UNSURE[1]:
                doubts.append(f"the model was unsure whether another document begins at {page_name(page)}")
                documents[-1].doubts.extend(doubts)
        finder.advance(index, bool(begins))
        if begins:
            documents.append(PageGroup([], doubts))
        documents[-1].pages.append(page)
    return documents


def second_document(pages: Sequence[PageText], labels: Sequence[str]) -> PageText | None:
    """The first page whose own text shows that another document begins. `labels` may stand before its number."""
    finder = _BoundaryFinder(pages, labels)
    for index, page in enumerate(pages):
        if finder.begins_document(index):
            return page
        # A mail's body may name all the invoices that are attached, so it is not compared with the later ones.
        finder.advance(index, bool(index and page.attachment and not pages[index - 1].attachment))
    return None


class _BoundaryFinder:
    """Goes through a file's pages in order, and keeps what is known of the current document."""

    def __init__(self, pages: Sequence[PageText], labels: Sequence[str]) -> None:
        pattern = number_pattern(labels)
        self._pages, self._signs = pages, [signs_of(page.text, pattern) for page in pages]
        self._read: list[int] = []  # the current document's pages that are not blank
        self._number: str | None = None

    @property
    def first_and_last(self) -> tuple[PageText, PageText]:
        return self._pages[self._read[0]], self._pages[self._read[-1]]

    def advance(self, index: int, begins: bool) -> None:
        if begins:
            self._read, self._number = [], None
        if self._pages[index].text.strip():
            self._read.append(index)
            self._number = self._number or self._signs[index].number

    def begins_document(self, index: int) -> bool | None:
        """None if the page's text does not decide."""
        text, signs = self._pages[index].text, self._signs[index]
        if not (text.strip() and self._read):  # a blank page is the back of a sheet
            return False
        first, previous = self.first_and_last
        has_same_number = bool(self._number and is_printed(self._number, text))
        has_new_number = bool(self._number and signs.number and not has_same_number) and not any(
            is_printed(str(signs.number), page.text) for page in (first, previous)
        )
        before = self._signs[self._read[-1]]
        if _follows(before, signs):
            return None if has_new_number else False  # a batch may be numbered from its first page to its last
        if has_new_number:
            return True
        if _restarts(before, signs):  # terms have a counter of their own too
            return True if signs.number or _is_filled_form(text) else None
        return False if has_same_number or _runs_on(previous.text, text) else None


def _restarts(before: PageSigns, after: PageSigns) -> bool:
    ended = {counter.words for counter in before.counters if counter.number == counter.total}
    return any(counter.number == 1 and counter.words in ended for counter in after.counters)


def _follows(before: PageSigns, after: PageSigns) -> bool:
    return any(counter._replace(number=counter.number + 1) in after.counters for counter in before.counters)


def _is_filled_form(text: str) -> bool:
    """Whether a page has a date or an amount, and short lines, as a bill has and terms in prose have not."""
    return bool(_FIGURE.search(text)) and median(len(line) for line in re.findall(r"\w[^\n|]*", text)) < PROSE_LINE


def _runs_on(before: str, after: str) -> bool:
    """Whether a sentence runs from the foot of one page to the top of the next."""
    ending, opening = before[-200:].split()[-3:], after[:200].split()[:3]
    return all(re.fullmatch(r"[^\W\d]+,?", word) and word.islower() for word in [*ending, *opening])
