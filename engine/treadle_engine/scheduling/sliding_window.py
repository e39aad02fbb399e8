"""The cache of sliding-window layers. A sequence holds only the pages that its next step attends to."""

from array import array
from collections.abc import Sequence

from treadle_engine.scheduling.pages import PagePool, pages_for
from treadle_engine.scheduling.plan import PAGE_TOKENS
from treadle_engine.scheduling.sequence import TokenSequence


class SlidingWindowCache:
    """Manages window pages. Those that leave the window stay in the prefix cache, under the full layers' hashes."""

    def __init__(self, pool: PagePool, window: int, step_tokens: int) -> None:
        self.pool = pool
        self._window, self._step_tokens = window, step_tokens

    def find(self, sequence: TokenSequence, parents: Sequence[bytes], length: int) -> tuple[int, list[int]]:
        """Return the longest prefix, up to `length`, whose last window is wholly cached, and that window's pages."""
        pages: list[int] = []
        index = pages_for(length) - 1
        while index >= self.first_seen(length):
            start = index * PAGE_TOKENS
            content = sequence.content(start, min(start + PAGE_TOKENS, length))
            match = self.pool.find(parents[index], content)
            if match is None or match.length < len(content):
                length, pages = start + (match.length if match else 0), []
            if match:
                pages.append(match.page)
            index -= 1
        return length, pages[::-1]

    def first_seen(self, position: int) -> int:
        """Return the index of the first page that the token at `position` attends to."""
        return max(0, position - self._window + 1) // PAGE_TOKENS

    def pages_wanted(self, computed: int, total: int) -> int:
        """The length of a page table that is enough for any next step."""
        return pages_for(min(total, computed + self._step_tokens))

    def grow(self, sequence: TokenSequence, total: int) -> bool:
        while len(sequence.window_pages) < self.pages_wanted(sequence.computed, total):
            if not self.pool.available:
                return False
            sequence.window_pages.append(self.pool.allocate())
        return True

    def advance(self, sequence: TokenSequence) -> None:
        while sequence.window_first < self.first_seen(sequence.computed):
            self.pool.release([sequence.window_pages[sequence.window_first]])
            sequence.window_first += 1

    def release(self, sequence: TokenSequence) -> None:
        self.pool.release(sequence.window_pages[sequence.window_first :])
        if sequence.window_copy_source is not None:
            self.pool.release([sequence.window_copy_source])
        sequence.window_pages, sequence.window_copy_source = array("i"), None
