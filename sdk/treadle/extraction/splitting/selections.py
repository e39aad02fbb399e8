"""The share of an input that one record is for."""

from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass, replace

from treadle.concurrency.flow import Wait
from treadle.cores.reading import MediaText, PageText
from treadle.extraction.prompting.asking import Asker
from treadle.extraction.splitting.boundaries import find_documents
from treadle.types.request import Turn
from treadle_types.media import Document, Media


@dataclass(frozen=True)
class Selection:
    """Turns with the words of their files. `pages` is None for a whole input, and for a file that has no pages."""

    turns: Sequence[Turn]
    texts: Mapping[Media, MediaText]
    pages: str | None = None
    attachment: str | None = None


def split_input(whole: Selection, each: str, asker: Asker, sees: bool) -> Generator[Wait, None, list[Selection]]:
    """A selection for each page or document of each file. Text that was given beside the files is in all of them."""
    selections = []
    for item, text in whole.texts.items():
        if text.contents is None or not text.contents.pages:
            selections.append(_with_file(whole, item, item, text))
            continue
        pages = text.contents.pages
        groups = [[page] for page in pages] if each == "page" else (yield from find_documents(pages, asker))
        for group in groups:
            shown, narrowed = (item, text) if len(groups) == 1 else _narrowed(item, text, group, sees)
            selection = _with_file(whole, item, shown, narrowed)
            selections.append(replace(selection, pages=_page_ranges(group), attachment=group[0].attachment))
    return selections or [whole]


def _narrowed(item: Media, text: MediaText, pages: Sequence[PageText], sees: bool) -> tuple[Media, MediaText]:
    """The item and its words, with only these pages."""
    assert text.contents
    text = replace(text, contents=replace(text.contents, pages=pages))
    is_mixed = pages[0].attachment is not None or text.kind != "pages"
    if not is_mixed:
        document = item if isinstance(item, Document) else Document(item.source, max_tokens=item.max_tokens)
        return replace(document, pages=_page_ranges(pages), id=None), text
    # An attachment cannot be selected as pages can, so the model gets its words.
    notices = list(text.notices)
    if sees and any(page.is_recognized for page in pages):
        notices.append(f"the model was shown the words of {pages[0].attachment or text.name}, and not its pictures")
    if item.max_tokens:
        notices.append(f"the max_tokens of {text.name} does not apply to a part of it")
    return replace(item, max_tokens=None), replace(text, kind="text", notices=notices)


def _with_file(whole: Selection, item: Media, shown: Media, text: MediaText) -> Selection:
    """The input with `shown` in place of `item`, and without its other files."""
    turns = []
    for turn in whole.turns:
        kept = (part for part in turn.parts if part is item or isinstance(part, str) or part not in whole.texts)
        turns.append(replace(turn, parts=tuple(shown if part is item else part for part in kept)))
    return Selection(turns, {shown: text})


def _page_ranges(pages: Sequence[PageText]) -> str:
    """Such as "3", "3-4" or "3-4,7"."""
    runs: list[list[int]] = []
    for page in pages:
        if runs and runs[-1][-1] == page.number - 1:
            runs[-1][1:] = [page.number]
        else:
            runs.append([page.number])
    return ",".join("-".join(map(str, run)) for run in runs)
