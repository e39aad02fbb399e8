"""Lays out pictures and documents for one model within a token budget, with a notice for whatever is left out."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

from treadle.render.draft import Placeholder
from treadle.render.length import count_up_to
from treadle.render.media.processor_options import ProcessorOptions
from treadle.render.media.slots import Encode, Pieces, PromptSlot, count_rows
from treadle_multimodal import CompoundDocument, MediaPolicy, Page, Picture, Preprocessor, read_pages
from treadle_multimodal.document.contents import Contents, PageText
from treadle_multimodal.document.parts import FlowPage
from treadle_types.errors import MediaError
from treadle_types.media import Media

CHARACTERS_PER_TOKEN = 3  # a cautious guess, to share the context between pages' pictures and their text


@dataclass(eq=False)
class DocumentLayout:
    """The part of `MediaLayout` that lays out pictures, pages and the text beside them."""

    model: str
    _preprocessor: Preprocessor
    policy: MediaPolicy
    _options: ProcessorOptions
    _encode: Encode
    _has_fallback_vision: bool
    _notices: list[str] = field(default_factory=list, init=False)

    def _budget(self, item: Media) -> int | None:
        """The most tokens that an item may take, by its own `max_tokens` and the policy. None is no limit."""
        return min(filter(None, (item.max_tokens, self.policy.max_item_tokens)), default=None)

    def _count_tokens(self, pieces: Sequence[str | PromptSlot], budget: int) -> int:
        return count_rows(pieces) + count_up_to(budget, [p for p in pieces if isinstance(p, str)], self._encode)

    def _pages(self, item: Media, pages: list[Picture], available_tokens: int) -> Pieces:
        """For a model that sees: each page's picture, followed by its text layer."""
        name, detail, budget = pages[0].content.name, self._options.detail(item), self._budget(item)
        texts = [f"Text of page {p.frame + 1}:\n{p.text}\n" if isinstance(p, Page) and p.text else "" for p in pages]
        has_text_layer = all(isinstance(page, Page) and (page.text or page.is_blank) for page in pages) and any(texts)
        if budget:
            words, min_rows = self._count_tokens(texts, budget), count_rows(self._pictures(pages, detail, 1))
            if has_text_layer and words <= budget < words + min_rows:
                return self._text_alone(pages)
            if min_rows <= budget < words + min_rows:
                self._notices.append(f"{name} is shown without its text layer, which would not fit in its budget")
                texts, words, has_text_layer = [""] * len(pages), 0, False
            budget = max(budget - words, 1)
        slots = self._pictures(pages, detail, budget)
        available_tokens -= sum(map(len, texts)) // CHARACTERS_PER_TOKEN
        if len(pages) > 1 and detail == "auto" and count_rows(slots) > available_tokens:
            slots = self._pictures(pages, detail, max(available_tokens, 1))
            if has_text_layer and count_rows(slots) > available_tokens:
                return self._text_alone(pages)
            self._notices.append(f"the {len(pages)} pages of {name} are shown in less detail, to fit in the context")
        return [piece for pair in zip(slots, texts, strict=True) for piece in pair if piece]

    def _text_alone(self, pages: list[Picture]) -> Pieces:
        self._notices.append(
            f"{pages[0].content.name} is read by its text alone, as pictures of its pages would not fit"
        )
        return self._text_layer(pages)

    def _pictures(self, pictures: Sequence[Picture], detail: str, budget: int | None) -> list[PromptSlot]:
        family, page_budget = self._preprocessor, budget and max(budget // len(pictures), 1)
        slots = []
        for picture in map(self._options.capped, pictures):
            plan = family.plan(picture, detail, page_budget)
            identity = f"{picture.content.digest} {picture.frame} {picture.width}x{picture.height}"
            slots.append(
                PromptSlot(Placeholder(family.placeholder), plan, identity, partial(family.tensors, picture, plan))
            )
        return slots

    def _text_layer(self, pictures: Sequence[Picture]) -> Pieces:
        """For a model that cannot see and has no reader: the text that a PDF holds."""
        name, pages = pictures[0].content.name, [page for page in pictures if isinstance(page, Page)]
        if not pages:
            raise MediaError(f"{name} is a picture, and {self.model} {self._supported_inputs}")
        if not any(page.text for page in pages):
            raise MediaError(
                f"{name} has no text layer, as it is a scan or blank, and {self.model} {self._supported_inputs}"
            )
        if unread := [str(page.frame + 1) for page in pages if not (page.text or page.is_blank)]:
            self._notices.append(f"{name} has no text on page {short_list(unread)}, and {self.model} cannot see it")
        if mixed := [str(page.frame + 1) for page in pages if page.text and (page.is_illustrated or page.regions)]:
            self._notices.append(
                f"{name} has pictures on page {short_list(mixed)}, and {self.model} gets only the text"
            )
        if undecoded := [str(page.frame + 1) for page in pages if page.text and page.has_noise]:
            self._notices.append(
                f"{name} has text on page {short_list(undecoded)} in a font that does not say which letters it draws,"
                f" and {self.model} cannot see it"
            )
        return [Contents(name, [PageText(page.frame + 1, page.text) for page in pages]).text]

    def _read_text(self, pictures: Sequence[Picture], contents: Contents) -> Pieces:
        """For a model that cannot see, what the text layer and the reader gave."""
        name, is_pdf = contents.name, isinstance(pictures[0], Page)
        if not any(page.text for page in contents.pages):
            cause = f"no text was found in {name}" if is_pdf else f"{name} is a picture in which no text was found"
            raise MediaError(f"{cause}, and {self.model} {self._supported_inputs}")
        self._notices += contents.notices
        pictured = [
            str(page.number)
            for page, picture in zip(contents.pages, pictures, strict=True)
            if page.text and (page.is_recognized or (isinstance(picture, Page) and picture.is_illustrated))
        ]
        if pictured:
            problem = f"has pictures on page {short_list(pictured)}" if is_pdf else "is a picture"
            hint = "; load it with fallback=True for pictures" if self._has_fallback_vision else ""
            self._notices.append(f"{name} {problem}, and {self.model} gets only the text{hint}")
        return [contents.text]

    def _compound(
        self, item: Media, document: CompoundDocument, contents: Contents | None, available_tokens: int
    ) -> Pieces:
        """Text and pictures in their order, with each page under its heading."""
        name, pictures = document.name, document.pictures
        if not (pictures and self._preprocessor.placeholder):
            return self._compound_text(document, contents)
        blocks = list(_blocks(document))
        texts, detail = [block for block in blocks if isinstance(block, str)], self._options.detail(item)
        budget = self._budget(item)
        budget = budget and max(budget - self._count_tokens(texts, budget), 1)
        slots = self._pictures(pictures, detail, budget)
        available_tokens -= sum(map(len, texts)) // CHARACTERS_PER_TOKEN
        is_reduced = len(pictures) > 1 and detail == "auto" and count_rows(slots) > available_tokens
        if is_reduced:
            budget = min(filter(None, (budget, max(available_tokens, 1))))
            slots = self._pictures(pictures, detail, budget)
        fixed = [page for part in document.parts for page in part.pages if isinstance(page, Picture)]
        has_text_layer = all(isinstance(page, Page) and (page.text or page.is_blank) for page in fixed)
        if budget and count_rows(slots) > budget and has_text_layer:
            self._notices.append(f"{name} is read by its text alone, as its pictures would not fit")
            return self._compound_text(document, None)
        if is_reduced:
            self._notices.append(
                f"the {len(pictures)} pictures of {name} are shown in less detail, to fit in the context"
            )
        self._notices += document.notices
        self._notices += [notice for page in fixed if isinstance(page, Page) for notice in page.notices]
        remaining = iter(slots)
        return [block if isinstance(block, str) else next(remaining) for block in blocks]

    def _compound_text(self, document: CompoundDocument, contents: Contents | None) -> Pieces:
        """`contents` has what the reader found in the pictures, if there is a reader."""
        if contents and any(not isinstance(page, Page) or page.is_illustrated for page in document.pictures):
            self._notices.append(f"{document.name} has pictures, and {self.model} gets only the text")
        contents = contents or read_pages(document.name, document, None)
        if not any(page.text for page in contents.pages):
            raise MediaError("; ".join([f"no text was found in {document.name}", *contents.notices]))
        self._notices += contents.notices
        return [contents.text]

    @property
    def _supported_inputs(self) -> str:
        if self._has_fallback_vision:
            return "takes only text on Treadle's own layers; load it with fallback=True for pictures"
        return "takes only text and audio" if self._preprocessor.audio_placeholder else "takes only text"


def _blocks(document: CompoundDocument) -> Iterator[str | Picture]:
    for part in document.parts:
        for page in part.pages:
            if isinstance(page, FlowPage):
                yield f"{PageText(page.number, '', attachment=part.attachment, section=page.section).heading}:\n"
                yield from (f"{block}\n" if isinstance(block, str) else block for block in page.blocks)
            else:
                yield f"{PageText(page.frame + 1, '', attachment=part.attachment).heading}:\n"
                yield page
                yield from [f"Its text:\n{page.text}\n"] if isinstance(page, Page) and page.text else ()


def short_list(words: Sequence[str]) -> str:
    return ", ".join(words[:5]) + (f" and {len(words) - 5} more" if len(words) > 5 else "")
