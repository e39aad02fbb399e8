"""The files that a command is given, checked before any model is loaded."""

import glob
import mimetypes
import os
import re
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from treadle.cores.reading.encodings import check_encoding, with_encoding
from treadle.flags.errors import UsageError
from treadle_multimodal import Clip, Content, MediaPolicy, Page, Picture, Sound, load, locate
from treadle_multimodal.content import detect_file_kind
from treadle_types.errors import MediaError, RequestError
from treadle_types.media import Audio, Document, Image, Media, Video

HIDDEN_NAME = re.compile(r"\.|~\$|(thumbs\.db|desktop\.ini|__MACOSX)$", re.IGNORECASE)  # on any system
# A file that crashes or hangs a decoder fails alone. The timeout allows for indexing hours of video in one step.
POLICY = MediaPolicy(isolated=True, decode_timeout=600)

InputKind = Literal["text", "picture", "video"]  # what a model must accept, apart from sound


@dataclass(frozen=True, slots=True)
class InputFile:
    """A file that was opened and checked."""

    media: Media
    sha256: str
    kind: InputKind
    has_sound: bool = False


def expand(names: Iterable[str], is_own: Callable[[str], bool]) -> list[str]:
    """Replace folders and patterns with their files, sorted and without repeats. Skips those that match `is_own`."""
    files: list[str] = []
    seen: set[Path] = set()
    for name in names:
        is_pattern = not os.path.lexists(name) and re.search(r"[*?[]", name)
        matches = glob.glob(os.path.expanduser(name), recursive=True) if is_pattern else [name]  # noqa: PTH111, PTH207
        found = [file for match in sorted(matches) for file in _walk(match, set()) if not is_own(file)]
        if not found or not (is_pattern or os.path.isdir(name)):  # noqa: PTH112 (Path raises for a long name)
            files.append(name)
            seen.add(Path(os.path.realpath(name)))
            continue
        for file in found:
            if (resolved := Path(file).parent.resolve() / Path(file).name) not in seen:
                files.append(file)
                seen.add(resolved)
    return files


def _walk(name: str, ancestors: set[str]) -> Iterator[str]:
    try:
        with os.scandir(name) as folder:
            entries = sorted(folder, key=lambda entry: entry.name)
    except (OSError, ValueError):  # not a folder; any other problem is reported when it is read
        yield name
        return
    if (real := os.path.realpath(name)) not in ancestors:  # symbolic links can form a cycle
        for entry in entries:
            if not HIDDEN_NAME.match(entry.name) and (entry.is_file() or entry.is_dir() or entry.is_symlink()):
                yield from _walk(entry.path, ancestors | {real})


def find(name: str) -> Content:
    """Locate a file's content. Raises `MediaError` for an empty folder or a pattern with no match."""
    if os.path.isdir(name) and os.access(name, os.R_OK):  # noqa: PTH112
        raise MediaError(f"the folder {name} has no files to read")
    if not os.path.lexists(name) and re.search(r"[*?]", name):
        raise MediaError(f"no file matches {name}")
    return locate(Path(name))


def check_flags(args: Namespace) -> None:
    """Check the values of the media flags, before any file or model is opened."""
    try:
        Document(None, pages=args.pages)
        if args.encoding is not None:
            check_encoding(args.encoding)
        Video(None, fps=args.fps)
        Audio(None, channels=_channels(args))
    except RequestError as error:
        raise UsageError(f"--{error}") from None
    if args.language is not None:
        from treadle.cores.speech import speech_request

        speech_request(b"", language=args.language)


def inspect(name: str, content: Content, args: Namespace) -> InputFile:
    """Open a file, and make it a media item with the flags for its kind. Raises `MediaError` if it is unusable."""
    digest, content = content.digest, with_encoding(Media(content), args.encoding, POLICY).source
    source = Path(name) if content.path else content  # a pipe can be read only once
    is_pdf = detect_file_kind(content) == "a PDF"  # which may be locked, or over the limit of pages as a whole
    document_options: dict[str, Any] = {"pages": args.pages, "password": args.password if is_pdf else None}
    loaded = load(Document(content, **document_options) if is_pdf else Media(content), POLICY)
    kind: InputKind = "text"
    audio_options: dict[str, Any] = {"channels": _channels(args), "language": args.language}
    if isinstance(loaded, str):
        _refuse_error_page(name, loaded)
        media = Media(source)
    elif isinstance(loaded, Sound):
        media = Audio(source, **audio_options)
    elif isinstance(loaded, Clip):
        kind, media = "video", Video(source, fps=args.fps, frames=args.frames, detail=args.detail, **audio_options)
    elif isinstance(loaded, list) and (len(loaded) > 1 or isinstance(loaded[0], Page)):
        kind = "text" if _reads_as_text(loaded) else "picture"
        media = Document(source, detail=args.detail, **document_options)
    else:
        kind, media = "picture", Image(source, detail=args.detail)
    has_sound = isinstance(loaded, Sound) or (isinstance(loaded, Clip) and loaded.has_sound)
    return InputFile(replace(media, max_tokens=args.media_tokens), digest, kind, has_sound)


def example_item(path: Path, args: Namespace) -> Media:
    """Make a media item of an example's file. Only the flags needed to open it apply, and not `--pages`."""
    if detect_file_kind(locate(path)) == "a PDF":
        return Document(path, password=args.password)
    return with_encoding(Media(path), args.encoding, POLICY)


def _channels(args: Namespace) -> list[str] | None:
    return None if args.channels is None else [name.strip() for name in args.channels.split(",")]


def _reads_as_text(pages: list[Picture]) -> bool:
    non_blank = [page for page in pages if not (isinstance(page, Page) and page.is_blank)]
    return bool(non_blank) and all(
        isinstance(page, Page) and page.text and not page.is_illustrated for page in non_blank
    )


def _refuse_error_page(name: str, text: str) -> None:
    """Refuse the error page that a failed download leaves in a file's place. A model would invent values for it."""
    mime_type = mimetypes.guess_type(Path(name).name)[0] or ""
    if mime_type.startswith("image/") and not name.endswith(".svg"):
        raise MediaError(f"{name} is text, not a picture")
    if re.match("audio/|video/|application/pdf", mime_type) and re.match(
        r"\s*<(!doctype html|html)", text, re.IGNORECASE
    ):
        raise MediaError(f"{name} is a web page, and not what its name says")
