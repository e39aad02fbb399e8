"""Zip archives: all their files at once, or one by a path that leads through the archive."""

import io
import re
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np

from treadle_multimodal.document.containers.unpacking import (
    Attachment,
    LimitError,
    UniqueNames,
    UnpackState,
    as_media_error,
)
from treadle_multimodal.io.file_bytes import Content
from treadle_multimodal.io.isolation import run_decoder
from treadle_multimodal.io.policy import MediaPolicy, one_line
from treadle_types.errors import MediaError

ZIP_SIGNATURE = rb"PK(\x03\x04|\x05\x06)"
HIDDEN_NAME = re.compile(r"\.|~\$|(thumbs\.db|desktop\.ini|__MACOSX)$", re.IGNORECASE)  # on any system
OFFICE_PARTS = "[content_types].xml", "mimetype"  # an archive with neither is no office file
ENCRYPTED, UTF8_NAME = 0x1, 0x800  # a member's flags
STORED, DEFLATED = 0, 8  # the other methods' decompressors cannot be held to a size
NAME_ENCODINGS = "utf-8", "cp850", "cp866", "cp932", "gb18030", "cp949", "big5"  # macOS's, and those of Windows
ENTRY_BYTES, MIN_DIRECTORY_BYTES = 1 << 10, 2 << 20  # what the directory may take: for each file, and in any case


def read_archive(content: Content, unpacking: UnpackState) -> Iterator[Attachment | str]:
    """Yields each file, or a notice in place of one that cannot be unpacked."""
    with content.open() as file:
        archive = _Archive(file, content.name, unpacking)
        for name in archive.members:
            try:
                yield Attachment(name, archive.read(name))
            except MediaError as error:
                yield str(error)


def count_office_size(content: Content, unpacking: UnpackState) -> None:
    """Counts an office file's parts against the limit on size."""
    with content.open() as file, _open_zip(file, content.name, unpacking) as archive:
        unpacking.count(size=sum(entry.file_size for entry in archive.infolist()))


def is_archive(content: Content, unpacking: UnpackState) -> bool:
    """Whether it is a zip archive, and not an office file, which is built as one."""
    from treadle_multimodal.document.office import detect_format

    if not re.match(ZIP_SIGNATURE, content.head):
        return False
    with content.open() as file, _open_zip(file, content.name, unpacking) as archive:
        marks = [entry for entry in archive.infolist() if entry.filename.lower() in OFFICE_PARTS]
        if not marks or any(entry.compress_type not in (STORED, DEFLATED) for entry in marks):
            return True
        unpacking.policy.check_size(content.size, content.name)
        file.seek(0)
        return detect_format(file.read()) is None


def member_names(content: Content, policy: MediaPolicy, password: str | None = None) -> list[str]:
    """The paths of an archive's files, through any archives inside it. Empty for any other kind of file.

    Raises `MediaError` if the archive is damaged or past a limit.
    """
    if not re.match(ZIP_SIGNATURE, content.head):
        return []
    return list(run_decoder(policy, content.name, _names, content, UnpackState(content.name, policy, password)))


@as_media_error()
def read_member(content: Content, path: str, policy: MediaPolicy, password: str | None) -> bytes | None:
    """The bytes of the file at one of `member_names`, or None if there is no such file."""
    if not re.match(ZIP_SIGNATURE, content.head):
        return None
    found = list(run_decoder(policy, content.name, _member, content, path, UnpackState(content.name, policy, password)))
    return found[0].tobytes() if found else None


def _names(content: Content, unpacking: UnpackState, depth: int = 1) -> Iterator[str]:
    if not is_archive(content, unpacking):
        return
    unpacking.check_depth(depth)
    with content.open() as file:
        archive = _Archive(file, content.name, unpacking)
        for name in archive.members:
            inner: list[str] = []
            try:
                if re.match(ZIP_SIGNATURE, next(archive.chunks(name, 4), b"")):
                    inner = list(_names(Content(name, archive.read(name)), unpacking, depth + 1))
            except LimitError:
                raise
            except MediaError:
                pass  # it is listed, and fails alone when it is read
            yield from [f"{name}/{path}" for path in inner] or [name]


def _member(content: Content, path: str, unpacking: UnpackState, depth: int = 1) -> Iterator[Any]:
    unpacking.check_depth(depth)
    with content.open() as file:
        archive = _Archive(file, content.name, unpacking)
        if path in archive.members:
            yield np.frombuffer(archive.read(path), np.uint8)
        elif name := next((name for name in archive.members if path.startswith(f"{name}/")), None):
            inner = Content(f"{content.name}/{name}", archive.read(name))
            yield from _member(inner, path.removeprefix(f"{name}/"), unpacking, depth + 1)


class _Archive:
    """An open archive whose files, apart from hidden ones, have been counted against the limits."""

    def __init__(self, file: BinaryIO, name: str, unpacking: UnpackState) -> None:
        self._zip, self._name, self._password = _open_zip(file, name, unpacking), name, unpacking.password
        entries, unique = self._zip.infolist(), UniqueNames()
        files = [
            (unique.add(path), entry)
            for path, entry in zip(_decoded_names(entries), entries, strict=True)
            if not path.endswith(("/", "\\"))
        ]
        self.members = {
            path: entry
            for path, entry in sorted(files, key=lambda file: file[0].split("/"))
            if not any(map(HIDDEN_NAME.match, path.split("/")))
        }
        unpacking.count(len(self.members), sum(entry.file_size for entry in self.members.values()))

    def read(self, path: str) -> bytes:
        data = io.BytesIO()
        data.writelines(self.chunks(path))
        return data.getvalue()

    def chunks(self, path: str, size: int = 1 << 20) -> Iterator[bytes]:
        """Unpacks a member in pieces. One read would unpack it all, and only then cut it to the size that it claims."""
        entry, name, password = self.members[path], f"{self._name}/{path}", self._password
        if entry.compress_type not in (STORED, DEFLATED):
            raise MediaError(f"{name} is compressed by a method that is not supported; zip it again with Deflate")
        if entry.flag_bits & ENCRYPTED and not password:
            raise MediaError(f"{name} is encrypted; give its password")
        try:
            with self._zip.open(entry, pwd=password.encode(errors="replace") if password else None) as member:
                while chunk := member.read(size):
                    yield chunk
        except Exception as error:  # of many unrelated types
            if entry.flag_bits & ENCRYPTED:
                raise MediaError(f"{name} is encrypted, and the password is wrong") from error
            raise MediaError(f"{name} is damaged: {one_line(error)}") from error


class _LimitedReads:
    """A file that refuses a large read. A zip's directory is read in one, and takes ten times its size once parsed."""

    def __init__(self, file: BinaryIO, unpacking: UnpackState) -> None:
        self._file, self._unpacking = file, unpacking
        self._limit = max(ENTRY_BYTES * unpacking.policy.max_attachments, MIN_DIRECTORY_BYTES)
        self.seek, self.tell, self.seekable = file.seek, file.tell, file.seekable

    def read(self, size: int = -1) -> bytes:
        if size > self._limit:
            raise self._unpacking.too_many_files()
        return self._file.read(size)


def _open_zip(file: BinaryIO, name: str, unpacking: UnpackState) -> Any:
    import pyzipper

    try:
        return pyzipper.AESZipFile(_LimitedReads(file, unpacking))
    except LimitError:
        raise
    except Exception as error:  # of many unrelated types
        raise MediaError(f"{name} is a damaged or truncated zip archive or office file") from error


def _decoded_names(entries: list[Any]) -> list[str]:
    """A name that is not marked as UTF-8 is in the encoding of the system that wrote it, which the archive omits."""
    import chardet

    unmarked = {entry: entry.filename.encode("cp437") for entry in entries if not entry.flag_bits & UTF8_NAME}
    found = chardet.detect(b"\n".join(unmarked.values()), include_encodings=NAME_ENCODINGS, no_match_encoding="cp850")
    encoding = found["encoding"] or "cp850"
    return [unmarked[entry].decode(encoding, "replace") if entry in unmarked else entry.filename for entry in entries]
