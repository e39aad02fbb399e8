"""Resolves a path, URL, file object or in-memory image to its bytes, under a `MediaPolicy`."""

import base64
import errno
import io
import os
import re
import threading
from pathlib import Path
from typing import Any
from urllib.parse import unquote, unquote_to_bytes, urlsplit

from treadle_multimodal.document.containers.archive import read_member
from treadle_multimodal.image.pixels import image_to_bmp
from treadle_multimodal.io.file_bytes import Content, file_stamp
from treadle_multimodal.io.policy import DEFAULT_POLICY, MediaPolicy, PrivateAddressError, one_line
from treadle_types.errors import MediaError
from treadle_types.media import UntrustedSource

SCHEME = re.compile(r"(data):|([a-z][a-z0-9+.-]+)://", re.IGNORECASE)
SLICE, URL_SAFE = 1 << 20, bytes.maketrans(b"-_", b"+/")

_seek_lock = threading.Lock()  # concurrent requests may share one file object


def locate(source: Any, policy: MediaPolicy = DEFAULT_POLICY, password: str | None = None) -> Content:
    """Resolves a source as `fetch` does, but leaves a regular local file on disk, whatever its size.

    A local path may lead through a zip archive, as in "two.zip/a.pdf", which `password` opens if it is encrypted.
    """
    name, is_trusted = _display_name(source), not isinstance(source, UntrustedSource)
    if not is_trusted and policy.files is None and _scheme(source) in ("", "file"):
        raise MediaError(
            f"cannot read {name}: a message dictionary may not name a local file; "
            "give a Path or a treadle.Media in its place, or allow a folder with MediaPolicy(files=)"
        )
    try:
        found = _read(source, name, policy.for_source(is_trusted), password)
    except PrivateAddressError as error:
        if policy.private_hosts is not None:
            raise MediaError(str(error)) from None
        raise MediaError(
            f"{error}, which a message dictionary may not name; "
            "give a treadle.Media in its place, or allow the host with MediaPolicy(private_hosts=)"
        ) from None
    except (OSError, ValueError, RuntimeError) as error:
        raise MediaError(f"cannot read {name}: {one_line(error)}") from error
    content = found if isinstance(found, Content) else Content(name, found)
    policy.check_size(len(content.data), name)
    if not content.size:
        raise MediaError(f"{name} is empty")
    return content


def fetch(source: Any, policy: MediaPolicy = DEFAULT_POLICY) -> Content:
    """Reads a path, an http(s), file or data URL, bytes, a file object, a PIL image or a numpy array into memory.

    Raises `MediaError` if the source is unreadable, empty, too large, or not allowed by `policy`.
    """
    content = locate(source, policy)
    if content.path is None:
        return content
    policy.check_size(content.size, content.name)
    with content.open() as file:
        return Content(content.name, file.read(content.size))


def is_array(source: object) -> bool:
    """Whether a source holds samples, frames or rows in memory, and is not a file."""
    return isinstance(source, list | tuple | dict) or hasattr(source, "__array__")


def _scheme(source: object) -> str:
    found = SCHEME.match(source) if isinstance(source, str) else None
    return (found[1] or found[2]).lower() if found else ""


def _display_name(source: Any) -> str:
    if _scheme(source) == "data":
        return "the data URL"
    if _scheme(source):
        source = re.sub(r"(?<=//)[^/]*@|[?#].*", "", source[:1000])  # passwords and signatures stay out of errors
    named = source if isinstance(source, str | os.PathLike) else getattr(source, "name", None)
    if not isinstance(named, str | os.PathLike):
        return f"the given {type(source).__name__}"
    name = os.fsdecode(named)
    name = name if len(name) <= 300 else name[:60] + "..."
    return name if name and name.isprintable() else repr(name)


def _read(source: Any, name: str, policy: MediaPolicy, password: str | None) -> bytes | Content:
    scheme = _scheme(source)
    if scheme == "data":
        return _decode_data_url(source)
    if scheme in ("http", "https"):
        from treadle_multimodal.io.download import download

        return download(source, name, policy)
    if scheme == "file" and urlsplit(source).netloc in ("", "localhost"):
        return _read_file(Path(unquote(urlsplit(source).path)), name, policy, password)
    if scheme:
        raise MediaError(f"cannot read {name}: only http, https, data and local file URLs are supported")
    if isinstance(source, Content):
        return source
    if isinstance(source, str | os.PathLike):
        return _read_file(Path(os.fsdecode(source)), name, policy, password)
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source)
    if hasattr(source, "__array_interface__") or hasattr(source, "__array__"):
        return image_to_bmp(source, name, policy)
    if hasattr(source, "read"):
        return _read_stream(source, name, policy)
    raise MediaError(f"{name} is not media; give a path, URL, bytes, file object, PIL image or numpy array")


def _decode_data_url(url: str) -> bytes:
    if (start := url.find(",") + 1) == 0:
        raise ValueError("it has no comma before its data")
    if url[max(start - 8, 0) : start].lower() != ";base64,":
        return unquote_to_bytes(url[start:])
    data, digits = io.BytesIO(), b""
    while start < len(url):  # a slice at a time, as each call holds the GIL
        end = start + SLICE
        end = escape if (escape := url.find("%", end - 2, end)) >= 0 else end
        digits += unquote_to_bytes(url[start:end]).translate(URL_SAFE, b" \t\r\n")
        if end >= len(url):
            digits = digits.rstrip(b"=")
            digits += b"=" * (-len(digits) % 4)
        complete_digits, start = len(digits) if end >= len(url) else max(len(digits) // 4 * 4 - 4, 0), end
        try:
            data.write(base64.b64decode(digits[:complete_digits], validate=True))
        except ValueError:
            raise ValueError("it is not valid base64") from None
        digits = digits[complete_digits:]
    return data.getvalue()


def _read_file(path: Path, name: str, policy: MediaPolicy, password: str | None) -> bytes | Content:
    if policy.files is True:
        path = path.expanduser()
    elif not policy.files:
        raise MediaError(f"cannot read {name}: local files are not allowed; send an http(s) or data URL")
    else:
        folder = Path(policy.files).resolve()
        path = (folder / path).resolve()
        if not path.is_relative_to(folder) or not _nearest_file(path):  # one error, which hides what exists
            raise MediaError(f"cannot read {name}: it is not a file under the folder allowed for media")
    if (archive := _nearest_file(path)) and archive != path:
        return _read_from_archive(archive, path.relative_to(archive).as_posix(), name, policy, password)
    if path.is_file() and (stamp := file_stamp(path))[0]:  # a pipe has no size, and can be read only once
        return Content(name, path=path.absolute(), stamp=stamp)
    with path.open("rb") as file:
        return _read_all(file, name, policy)


def _nearest_file(path: Path) -> Path | None:
    """The file at a path, or the one that the path leads through."""
    return next((step for step in (path, *path.parents) if step.is_file()), None)


def _read_from_archive(archive: Path, member: str, name: str, policy: MediaPolicy, password: str | None) -> bytes:
    content = Content(name.removesuffix(f"/{member}"), path=archive.absolute(), stamp=file_stamp(archive))
    if (data := read_member(content, member, policy, password)) is None:
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
    return data


def _read_stream(file: Any, name: str, policy: MediaPolicy) -> bytes:
    if not (hasattr(file, "seekable") and file.seekable()):
        return _read_all(file, name, policy)
    with _seek_lock:
        file.seek(0)
        return _read_all(file, name, policy)


def _read_all(file: Any, name: str, policy: MediaPolicy) -> bytes:
    data = io.BytesIO()
    while piece := file.read(1 << 20):
        data.write(piece.encode() if isinstance(piece, str) else piece)
        policy.check_size(data.tell(), name)
    return data.getvalue()
