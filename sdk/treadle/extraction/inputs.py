"""An input as one model is shown it, and as the text that its values are looked up in."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from treadle.concurrency.flow import Task
from treadle.cores.reading import MediaText
from treadle.extraction.models import ModelChoice
from treadle.extraction.prompting.prompts import tagged_document
from treadle.extraction.sources import SourceText
from treadle.types.request import Turn
from treadle_types.errors import MediaError, RequestError
from treadle_types.media import Embedding, Media, Video


@dataclass
class ShownInput:
    """The parts of the prompt for one input, and the text in which its values are looked up."""

    parts: list[str | Media] = field(default_factory=list)
    source_text: SourceText = field(default_factory=SourceText)
    notices: list[str] = field(default_factory=list)
    # The rest is for reading it in parts, which have words in place of the pictures of pages.
    wordless: list[Media] = field(default_factory=list)  # shown with the first part
    notices_if_cut: list[str] = field(default_factory=list)
    can_be_cut: bool = True  # false if the caller gave an item a budget, which shortens it instead


def read_input(models: ModelChoice, turns: Sequence[Turn]) -> Task[dict[Media, MediaText]]:
    """The words of each file in the turns."""
    texts = {}
    for part in (part for turn in turns for part in turn.parts):
        if isinstance(part, Media) and not isinstance(part, Embedding):
            texts[part] = yield from models.read(part)
    return texts


def show_input(turns: Sequence[Turn], texts: Mapping[Media, MediaText], sees: bool) -> ShownInput:
    """The input as the model gets it, with pictures if it `sees`. Raises `MediaError` if it would get nothing."""
    shown, passages = ShownInput(), []
    for turn in turns:
        speaker = f"{turn.role}: " if len(turns) > 1 else ""
        for part in turn.parts:
            if isinstance(part, str):
                passages.append(shown.source_text.add_text(part, speaker))
            elif part in texts:
                passages.append(_add_file(shown, part, texts[part], sees))
            else:
                shown.parts.append(part)
                shown.wordless.append(part)
                shown.source_text.is_complete = False
    if text := "\n\n".join(passage for passage in passages if passage.strip()):
        shown.parts.append(tagged_document(text))
    if not shown.parts and texts:
        first = next(iter(texts.values()))
        raise MediaError("; ".join([f"no text was found in {first.name}", *first.notices]))
    if not shown.parts:
        raise RequestError("the input is empty: there is nothing to extract from")
    return shown


def _add_file(shown: ShownInput, item: Media, text: MediaText, sees: bool) -> str:
    """Adds the item itself where the model should get it, and gives the words that must be shown beside it."""
    shown.notices += text.notices
    if text.contents is not None:
        words = shown.source_text.add_contents(text.contents)
        is_seen = sees and text.kind != "text"
        if not words.strip():
            shown.source_text.is_complete = False
            shown.notices.append(f"no text was found in {text.name}")
            shown.wordless += [item] if is_seen else []
        elif item.max_tokens:
            shown.can_be_cut = False
        elif is_seen:
            shown.notices_if_cut.append(f"{text.name} was read in parts, so the model got its words and no pictures")
        if is_seen or (item.max_tokens and words.strip()):  # the renderer holds an item to its budget
            shown.parts.append(item)
            is_scan = any(page.is_recognized for page in text.contents.pages)
            return words if is_seen and is_scan and not item.max_tokens else ""
        return words
    if text.segments is None or text.kind == "video":
        shown.source_text.is_complete = False
    if text.segments is None:
        shown.parts.append(item)
        shown.wordless.append(item)
        return ""
    if text.kind == "video" and sees:
        silent = replace(item, sound=False) if isinstance(item, Video) else Video(item.source, id=item.id, sound=False)
        shown.wordless.append(replace(silent, max_tokens=item.max_tokens))
        shown.parts.append(shown.wordless[-1])
    elif text.kind == "video":
        shown.notices.append(f"the model cannot see the frames of {text.name}, and has only its soundtrack")
    return "Transcript:\n" + shown.source_text.add_transcript(text.name, text.segments)
