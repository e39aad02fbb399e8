"""Finds the sound that lies past the end that a file's header states, where FFmpeg would stop.

A recorder that dies leaves an old length in its header, and `cat` leaves one header after another.
"""

import re
import struct
from typing import BinaryIO, NamedTuple

from treadle_multimodal.io.ffmpeg import ASF_SIGNATURE, MAX_MP4_BOXES, UNKNOWN_SIZES, Pieces, declared_size
from treadle_multimodal.io.file_bytes import Content
from treadle_types.errors import MediaError

MAX_PARTS = 4096
MIN_AUDIO_BYTES = 1024  # bytes; fewer are taken for padding
_TAGS = (b"ID3", b"TAG", b"APETAGEX")
_CHUNK_NAME = re.compile(rb"[A-Za-z0-9_][ -~]{3}")


class _ChunkLayout(NamedTuple):
    """Describes a format that is a series of chunks, each with a name and a size."""

    first: int  # the offset of the first chunk
    name_bytes: int
    size: str  # as `struct` spells it
    sound: bytes  # the name of the chunk that holds it
    alignment: int
    size_includes_header: bool = False  # a size includes the name and itself

    @property
    def head(self) -> int:
        return self.name_bytes + struct.calcsize(self.size)


_WAV, _AIFF = _ChunkLayout(12, 4, "<I", b"data", 2), _ChunkLayout(12, 4, ">I", b"SSND", 2)
_LAYOUTS = {
    rb"(RIFF|RF64)....WAVE": _WAV,
    rb"FORM....AIF[FC]": _AIFF,
    rb"riff\x2e\x91\xcf\x11": _ChunkLayout(40, 16, "<Q", b"data", 8, size_includes_header=True),
    rb"caff\0\x01": _ChunkLayout(8, 4, ">Q", b"data", 1),
}
_RF64_SIZE = 28  # the offset of the data size, which is too large for its chunk's header


def split_parts(content: Content) -> list[Pieces | None]:
    """Splits a file into its recordings, each as pieces with a corrected header. None means the file unchanged."""
    parts: list[Pieces | None] = []
    start = 0
    with content.open() as file:
        walker = _PartFinder(file, content)
        while start < content.size:
            if len(parts) == MAX_PARTS:
                raise MediaError(f"{content.name} joins more than the limit of {MAX_PARTS:,} recordings")
            pieces, start = walker.part(start)
            parts.append(pieces)
    return [None] if parts in ([], [[range(content.size)]]) else parts


class _PartFinder:
    """Walks a file's chunks or boxes, to find where each recording in it ends."""

    def __init__(self, file: BinaryIO, content: Content) -> None:
        self._file, self._size, self._name = file, content.size, content.name
        self._chunks_left = MAX_MP4_BOXES

    def part(self, start: int) -> tuple[Pieces, int]:
        """Returns the pieces of the recording at `start`, and the offset of the next one."""
        head, end = self._read(start, 8192), self._size
        if layout := _layout_of(head):
            return self._chunked_part(start, layout)
        if head[4:8] == b"ftyp":
            end = self._next_mp4(start)
        elif head.startswith(ASF_SIGNATURE) and (size := declared_size(head)) > 0:
            end = start + size if self._read(start + size, 4) == ASF_SIGNATURE else end
        return [range(start, end)], end

    def _chunked_part(self, start: int, layout: _ChunkLayout) -> tuple[Pieces, int]:
        unchanged: tuple[Pieces, int] = [range(start, self._size)], self._size
        position = start + layout.first
        while (length := self._chunk_length(position, layout)) and self._read(position, 4) != layout.sound:
            position += length + -length % layout.alignment
        if self._read(position, 4) != layout.sound:
            return unchanged
        offset, form = position + layout.name_bytes, layout.size
        if self._read(start, 4) == b"RF64":
            offset, form = start + _RF64_SIZE, "<Q"
        stated = self._number(offset, form)
        end = position + stated + (0 if layout.size_includes_header else layout.head)
        if end > self._size:
            if start and not any(stated in sizes for sizes in UNKNOWN_SIZES):
                raise MediaError(f"{self._name} is truncated: it has {self._size:,} of its {end:,} bytes")
            return unchanged
        rest = end
        while following := self._next_chunk(rest, start, layout):
            rest, length = following
            if not length:
                return [range(start, rest)], rest
            rest += length
        extra = self._size - rest
        if extra < MIN_AUDIO_BYTES or any(self._read(rest + padding, 8).startswith(_TAGS) for padding in (0, 1)):
            return unchanged
        size = struct.pack(form, min(stated + extra, 256 ** struct.calcsize(form) - 1))
        return [range(start, offset), size, range(offset + len(size), end), range(rest, self._size)], self._size

    def _next_chunk(self, end: int, start: int, layout: _ChunkLayout) -> tuple[int, int] | None:
        """The place and length of the chunk after `end`, padded or not. Another recording has a length of 0."""
        for offset in (end + (start - end) % layout.alignment, end):
            if _layout_of(self._read(offset, 12)):
                return offset, 0
            if length := self._chunk_length(offset, layout):
                return offset, length
        return None

    def _chunk_length(self, offset: int, layout: _ChunkLayout) -> int:
        """Returns the length of the chunk at `offset`, header included, or 0 if no valid chunk starts there."""
        self._chunks_left -= 1
        if self._chunks_left < 0 or not _CHUNK_NAME.fullmatch(self._read(offset, 4)):
            return 0
        length = self._number(offset + layout.name_bytes, layout.size)
        length += 0 if layout.size_includes_header else layout.head
        return length if layout.head <= length <= self._size - offset else 0

    def _next_mp4(self, offset: int) -> int:
        kinds: set[bytes] = set()
        while self._chunks_left > 0:
            self._chunks_left -= 1
            size, kind = self._number(offset, ">I"), self._read(offset + 4, 4)
            if kind == b"ftyp" and {b"moov", b"mdat"} <= kinds:
                return offset
            if (size := self._number(offset + 8, ">Q") if size == 1 else size) < 8 or not kind.isalnum():
                break
            kinds.add(kind)
            offset += size
        return self._size

    def _number(self, offset: int, form: str) -> int:
        width = struct.calcsize(form)
        return int(struct.unpack(form, self._read(offset, width).ljust(width, b"\0"))[0])

    def _read(self, offset: int, count: int) -> bytes:
        self._file.seek(min(offset, self._size))
        return self._file.read(count)


def _layout_of(head: bytes) -> _ChunkLayout | None:
    return next((layout for mark, layout in _LAYOUTS.items() if re.match(mark, head, re.DOTALL)), None)
