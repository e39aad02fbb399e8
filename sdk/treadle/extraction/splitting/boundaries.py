"""Finds where one document of a file ends and the next begins."""

from collections.abc import Generator, Sequence
from itertools import groupby

from treadle.concurrency.flow import Wait
from treadle.cores.reading import PageText
from treadle.extraction.prompting.asking import Asker


def find_documents(pages: Sequence[PageText], asker: Asker) -> Generator[Wait, None, list[list[PageText]]]:
    """The pages of each document."""
    yield from ()
    return [list(group) for _, group in groupby(pages, lambda page: page.attachment)]
