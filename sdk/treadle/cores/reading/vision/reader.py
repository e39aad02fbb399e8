"""Reads pages with a vision model on our engine, and checks what it writes against the page's ink."""

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import PIL.Image

from treadle.concurrency.flow import Stream
from treadle.cores.default_models import default_quantization
from treadle.cores.reading.vision.doctags import DocTagsElement, read_elements
from treadle.cores.reading.vision.loops import real_elements, text_loop
from treadle.cores.reading.vision.markdown import place_markdown, with_printed_rows
from treadle.cores.reading.vision.marks import Box, InkMarks, find_marks
from treadle.cores.reading.vision.page import ShownPage
from treadle.cores.reading.vision.text import ScoredText, place_transcript
from treadle.intake import chat_request
from treadle.structured.answer import updates
from treadle.types.job import Core, CoreOpener, Logprob
from treadle_multimodal.document.contents import PageWord, Recognition
from treadle_multimodal.families.pixtral import is_lighton_ocr
from treadle_types.errors import ModelError
from treadle_types.media import Image

Markup = Literal["doctags", "markdown", "text"]  # what a model writes
PROMPTS: dict[Markup, list[str]] = {
    "doctags": ["Convert this page to docling."],
    "markdown": [],  # LightOnOCR was trained on pictures alone, and repeats any words that it is given
    "text": ["Transcribe all the text in this picture exactly, line by line. Write nothing else."],
}

MAX_PIXELS = 5_000_000  # that are searched for ink; the models see fewer
MAX_TOKENS = 6000
TOKENS_PER_MARK = 6  # a short table cell costs several tokens for each character
LOOP_CHECK_TOKENS = 16
MIN_SHARE_READ = 0.35  # characters written for each mark on the page; faint print has two marks a character


@dataclass(slots=True)
class _Attempt:
    """What came of showing the model one picture. Boxes are in pixels."""

    words: list[PageWord] = field(default_factory=list)
    covered: list[tuple[Box, int]] = field(default_factory=list)  # each with its number of characters
    notices: list[str] = field(default_factory=list)

    def add(self, elements: list[DocTagsElement], marks: InkMarks) -> None:
        for element in elements:
            if words := element.words(marks):
                self.words += words
                self.covered.append((element.box, element.character_count))

    @property
    def evidence(self) -> float:
        """About how many characters were read with certainty."""
        return sum(len(word.text) * word.score for word in self.words)


def load_vision_reader(name: str, open_core: CoreOpener) -> "VisionReader":
    """`name` is a vision model's hub name or folder. On a CPU, its weights are quantized to int8."""
    from treadle_engine import Checkpoint

    checkpoint = Checkpoint.open(name)
    if not any("vision" in key or "image" in key for key in checkpoint.config.get("thinker_config", checkpoint.config)):
        raise ModelError(f"{name} cannot be the reader: it is not a vision model")
    is_quantized = "quantization_config" in checkpoint.config or checkpoint.gguf
    vocabulary = json.dumps([checkpoint.json(file) for file in ("tokenizer_config.json", "added_tokens.json")])
    if checkpoint.gguf:
        vocabulary = json.dumps(checkpoint.json("tokenizer.json").get("added_tokens"))
    markup: Markup = "doctags" if "<doctag>" in vocabulary else "text"
    core = open_core(name, quantization=None if is_quantized else default_quantization(), reader="none")
    return VisionReader(core, "markdown" if is_lighton_ocr(checkpoint.json) else markup)


class VisionReader:
    """A `PageReader`. A model that writes DocTags says where each paragraph is; any other gives only the text."""

    def __init__(self, core: Core, markup: Markup) -> None:
        self._core, self._markup, self._writes_doctags = core, markup, markup == "doctags"

    def recognize(self, picture: PIL.Image.Image) -> Recognition:
        """The words in a picture. What the model may have missed or repeated is in the notices."""
        factor = math.ceil(math.sqrt(picture.width * picture.height / MAX_PIXELS))
        picture = picture.convert("RGB").reduce(factor)
        if not len(marks := find_marks(picture)):
            return Recognition(())
        page = ShownPage(picture, int(marks.is_sideways()))
        attempt = self._read(page.picture, page.marks)
        if attempt.evidence < MIN_SHARE_READ * len(page.marks):  # only reading shows that a page is upside down
            turned_page = ShownPage(picture, page.quarter_turns + 2)
            turned = self._read(turned_page.picture, turned_page.marks)
            if turned.evidence > 1.5 * attempt.evidence:
                page, attempt = turned_page, turned
        if self._writes_doctags:
            self._read_missed(page, attempt)
        elif attempt.words:
            attempt.notices.append(f"the words' boxes are not exact: {self._core.info.model} gives no places")
        if attempt.words and sum(len(word.text) for word in attempt.words) < MIN_SHARE_READ * len(page.marks):
            attempt.notices.append("the reader wrote much less than is printed, so some text may be missing")
        words = [replace(word, box=page.fractions(word.box)) for word in attempt.words]
        return Recognition(words, page.quarter_turns, page.skew, list(dict.fromkeys(attempt.notices)))

    def close(self) -> None:
        self._core.close()

    def _read(self, picture: PIL.Image.Image, marks: InkMarks) -> _Attempt:
        if not len(marks):
            return _Attempt()
        if not self._writes_doctags:
            written, notices = self._generate(
                picture, marks, lambda text: text_loop(with_printed_rows(text), marks, marks.bounds)
            )
            place = place_markdown if self._markup == "markdown" else place_transcript
            return _Attempt(place(written, marks), notices=notices)
        elements, notices = self._elements(picture, marks)
        attempt = _Attempt(notices=notices)
        attempt.add(elements, marks)
        return attempt

    def _elements(self, picture: PIL.Image.Image, marks: InkMarks) -> tuple[list[DocTagsElement], list[str]]:
        def find_loop(text: str) -> int | None:
            elements = read_elements(ScoredText(text, ()), picture.size)
            if not elements:
                return text_loop(text, marks, marks.bounds)
            real, is_looping = real_elements(elements[:-1], marks)
            if is_looping:
                return real[-1].end if real else 0
            last = elements[-1]
            kept = text_loop(last.content.text, marks, last.box)
            return None if kept is None else last.end - len(last.content.text) + kept

        written, notices = self._generate(picture, marks, find_loop)
        return real_elements(read_elements(written, picture.size), marks)[0], notices

    def _read_missed(self, page: ShownPage, attempt: _Attempt) -> None:
        """Shows the model, once more and alone, the print that it gave no element for."""
        missed = page.marks.uncovered(attempt.covered)
        if missed and attempt.covered:
            picture, (left, top) = page.only(missed)
            marks = InkMarks.joined(missed)
            shown_marks = marks.moved(-left, -top)
            elements, notices = self._elements(picture, shown_marks)
            attempt.notices += notices
            for element in elements:
                # With little in the picture, the model's boxes are far too large, so they are shrunk to the print.
                if len(inside := shown_marks.within(element.box, marks.height, marks.height / 2)):
                    attempt.add([replace(element, box=inside.moved(left, top).bounds)], marks)
            missed = page.marks.uncovered(attempt.covered)
        if missed:
            first, last = page.fractions(InkMarks.joined(missed).bounds)[1::2]
            attempt.notices.append(
                f"the reader gave no text for {len(missed)} marked area{'s' * (len(missed) > 1)}, "
                f"between {first:.0%} and {last:.0%} of the way down"
            )

    def _generate(
        self, picture: PIL.Image.Image, marks: InkMarks, find_loop: Callable[[str], int | None]
    ) -> tuple[ScoredText, list[str]]:
        """The model's answer and notices. `find_loop` gives how much of a text to keep, once the text is a loop."""
        request = chat_request(
            [Image(picture), *PROMPTS[self._markup]],
            temperature=0,
            logprobs=True,
            max_tokens=min(256 + TOKENS_PER_MARK * len(marks), MAX_TOKENS),
            skip_special_tokens=not self._writes_doctags,
        )
        text, checked = "", 0
        tokens: list[Logprob] = []
        # `LLM.stream` would lose the log-probabilities of an answer that is stopped early.
        with Stream(updates(self._core, request)) as stream:
            for update in stream:
                text += "".join(event.text for event in update.events if event.type == "text")
                tokens += update.logprobs
                if update.end or len(tokens) >= checked + LOOP_CHECK_TOKENS:
                    checked = len(tokens)
                    if (kept := find_loop(text)) is not None:
                        notice = "the reader began to repeat itself and was stopped, so some text may be missing"
                        return _scored(text, tokens)[:kept], [notice]
        is_cut = stream.reply.finish_reason == "length"
        notices = [f"the reader was stopped after {len(tokens)} tokens, so some text may be missing"] if is_cut else []
        return _scored(text, tokens), notices


def _scored(text: str, tokens: Sequence[Logprob]) -> ScoredText:
    """The tokens may spell more than the text has, such as reasoning, so each character is looked up among them."""
    all_bytes = b"".join(token.token_bytes for token in tokens)
    by_byte = [math.exp(token.logprob) for token in tokens for _ in token.token_bytes]
    offset = max(all_bytes.rfind(text.strip().encode()), 0)
    probabilities = []
    for character in text:
        found = -1 if character.isspace() else all_bytes.find(character.encode(), offset)
        if found >= 0:
            offset = found + len(character.encode())
        probabilities.append(min(by_byte[found:offset]) if found >= 0 else 0.0)
    return ScoredText(text, probabilities)
