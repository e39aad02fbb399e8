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

from treadle.extraction.labels import Label
from treadle.flags.errors import UsageError
from treadle_multimodal import Clip, CompoundDocument, Content, MediaPolicy, Page, Picture, Sound, load, locate
from treadle_multimodal.document.containers.archive import HIDDEN_NAME, member_names
from treadle_multimodal.file_kinds import FileKind, detect_file_kind
from treadle_types.errors import MediaError, RequestError
from treadle_types.media import Audio, Document, Image, Media, Video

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


def expand_inputs(names: Iterable[str], is_own: Callable[[str], bool], password: str | None = None) -> list[str]:
    """Replace folders, patterns and zip archives with their files, in order. Skips those that match `is_own`."""
    return [member for name in _expand_folders(names, is_own) for member in _expand_archive(name, password)]


def _expand_archive(name: str, password: str | None) -> list[str]:
    if not os.path.isfile(name):  # noqa: PTH113 (Path raises for a long name)
        return [name]  # a pipe can be read only once
    try:
        return [f"{name}/{member}" for member in member_names(locate(Path(name)), POLICY, password)] or [name]
    except MediaError:
        return [name]  # it fails alone when it is read


def _expand_folders(names: Iterable[str], is_own: Callable[[str], bool]) -> list[str]:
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


def find_input(name: str, password: str | None = None) -> Content:
    """Locate a file's content. Raises `MediaError` for an empty folder or a pattern with no match."""
    if os.path.isdir(name) and os.access(name, os.R_OK):  # noqa: PTH112
        raise MediaError(f"the folder {name} has no files to read")
    try:
        return locate(Path(name), POLICY, password)
    except MediaError as error:
        if isinstance(error.__cause__, FileNotFoundError) and re.search(r"[*?]", name):
            raise MediaError(f"no file matches {name}") from None
        raise


def check_flags(args: Namespace) -> None:
    """Check the values of those media flags that the command has, before any file or model is opened."""
    given = vars(args)
    try:
        Document(None, pages=given.get("pages"), password=args.password, encoding=args.encoding)
        Video(None, fps=given.get("fps"))
        Audio(None, channels=channel_names(given.get("channels")))
    except RequestError as error:
        raise UsageError(f"--{error}") from None
    if given.get("language") is not None:
        from treadle.cores.speech import speech_request

        speech_request(b"", language=args.language)


def inspect_input(name: str, content: Content, args: Namespace) -> InputFile:
    """Open a file, and make it a media item with the flags for its kind. Raises `MediaError` if it is unusable."""
    # A pipe can be read only once, and only a `Document` has a password for a path through an archive.
    is_read_again = content.path or not (os.path.exists(name) or args.password)  # noqa: PTH110
    source = Path(name) if is_read_again else content
    file_kind = detect_file_kind(content, args.encoding)
    document_options = _opening_options(file_kind, args) | {"pages": args.pages}
    if file_kind in ("a PDF", "a document"):  # which may be over the limit of pages as a whole
        loaded = load(Document(content, **document_options), POLICY)
    else:
        loaded = load(_opened_item(content, file_kind, args), POLICY)
    if file_kind == "text":
        _refuse_error_page(name, content.head)
    kind: InputKind = "text"
    audio_options: dict[str, Any] = {"channels": channel_names(args.channels), "language": args.language}
    if isinstance(loaded, str):
        media = _opened_item(source, file_kind, args)
    elif isinstance(loaded, CompoundDocument):
        has_pages = any(isinstance(part.pages[0], Picture) for part in loaded.parts)
        kind = "picture" if has_pages and not _reads_as_text(loaded.pictures) else "text"
        media = Document(source, detail=args.detail, **document_options)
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
    return InputFile(replace(media, max_tokens=args.media_tokens), content.digest, kind, has_sound)


def example_item(label: Label, args: Namespace) -> Media:
    """Make a media item of an example's file. Only the flags needed to open it apply, and not `--pages`."""
    content = locate(label.file, POLICY, args.password)
    source, kind = label.file if content.path else content, detect_file_kind(content, args.encoding)
    if label.pages or label.attachment:
        return Document(source, pages=label.pages, attachment=label.attachment, **_opening_options(kind, args))
    return _opened_item(source, kind, args)


def _opened_item(source: Path | Content, kind: FileKind, args: Namespace) -> Media:
    options = _opening_options(kind, args)
    return Document(source, **options) if options or kind == "a PDF" else Media(source)


def _opening_options(kind: FileKind, args: Namespace) -> dict[str, Any]:
    """The flags that were given and that can apply to a kind of file. Others must not change its checkpoint's key."""
    names = ("password", "encoding") if kind in ("a PDF", "a document") else ("encoding",) if kind == "text" else ()
    return {name: value for name in names if (value := getattr(args, name)) is not None}


def channel_names(flag: str | None) -> list[str] | None:
    return None if flag is None else [name.strip() for name in flag.split(",")]


def _reads_as_text(pages: list[Picture]) -> bool:
    non_blank = [page for page in pages if not (isinstance(page, Page) and page.is_blank)]
    return bool(non_blank) and all(
        isinstance(page, Page) and page.text and not page.is_illustrated for page in non_blank
    )


def _refuse_error_page(name: str, head: bytes) -> None:
    """Refuse the error page that a failed download leaves in a file's place. A model would invent values for it."""
    mime_type = mimetypes.guess_type(Path(name).name)[0] or ""
    if mime_type.startswith("image/") and not name.endswith(".svg"):
        raise MediaError(f"{name} is text, not a picture")
    if re.match("audio/|video/|application/pdf", mime_type) and re.match(
        rb"(\xef\xbb\xbf)?\s*<(!doctype html|html)", head, re.IGNORECASE
    ):
        raise MediaError(f"{name} is a web page, and not what its name says")
