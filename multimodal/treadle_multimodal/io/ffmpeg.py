"""Opens audio and video with FFmpeg, and detects truncation, which FFmpeg does not report."""

import contextlib
import re
import struct
from collections.abc import Iterator
from typing import Any, BinaryIO

from treadle_multimodal.io.file_bytes import Content
from treadle_multimodal.io.policy import one_line
from treadle_types.errors import MediaError

DURATION_TOLERANCE = 0.3  # seconds by which codec delay and rounding can shift a valid file's duration
UNKNOWN_SIZES = range(0x7FFF0000, 0x80010000), range(0xFFFF0000, 1 << 32)  # as written by programs that cannot seek
MAX_MP4_BOXES = 1 << 17  # enough for a day of two-second fragments
ASF_SIGNATURE = b"\x30\x26\xb2\x75"  # WMA and WMV
MAX_DEMUX_RETRIES = 1 << 16
TRANSPORT_PACKETS = (188, 0), (192, 4), (204, 0)  # MPEG-TS variants: packet size, offset of the sync byte

# The first bytes of audio files, and of containers that may hold video. FFmpeg knows other formats too.
AUDIO_SIGNATURE = rb"(RIFF|RF64)....WAVE|FORM....AIF|fLaC|ID3|#!AMR|caff|\.snd|\xff[\xe2\xe3\xf0-\xf3\xf8-\xfb]"
VIDEO_SIGNATURE = (
    rb"....(ftyp|moov|mdat|wide|free)|\x1a\x45\xdf\xa3|\x30\x26\xb2\x75|OggS|RIFF....AVI |FLV\x01|nut/|YUV4MPEG2 W"
    rb"|\0\0\x01[\xb3\xba]|G.{187}G.{187}G"
)

Pieces = list[range | bytes]  # ranges of a file, and bytes to go between them


@contextlib.contextmanager
def open_container(content: Content, pieces: Pieces | None = None) -> Iterator[Any]:
    """Opens a PyAV container. With `pieces`, FFmpeg reads those in place of the whole file."""
    import av

    try:
        with content.open() as file:
            _check_not_truncated(content, file)
            view = _SplicedFile(file, pieces or [range(content.size)])
            # A playlist must not make FFmpeg open other files or addresses, nor a name decide the format.
            options = {"protocol_whitelist": "none"}
            with av.open(view, "r", options=options, metadata_errors="ignore") as container:
                yield container
    except (av.FFmpegError, OSError, ValueError) as error:
        cause = f"damaged, truncated or not a recording of a known format: {one_line(error)}"
        raise MediaError(f"{content.name} is {cause}") from error


def demux(container: Any, *streams: Any) -> Iterator[Any]:
    """Yields packets, retrying whenever FFmpeg finds none in a stretch of a transport stream."""
    for _ in range(MAX_DEMUX_RETRIES):
        with contextlib.suppress(BlockingIOError):
            yield from container.demux(*streams)
            return
    yield from container.demux(*streams)


class _SplicedFile:
    """A nameless file object that reads a list of pieces as one file."""

    def __init__(self, file: BinaryIO, pieces: Pieces) -> None:
        self._file, self._pieces, self._at = file, pieces, 0

    def read(self, count: int) -> bytes:
        position = self._at
        for piece in self._pieces:
            if wanted := piece[position : position + count]:
                if isinstance(wanted, range):
                    self._file.seek(wanted.start)
                    wanted = self._file.read(len(wanted))
                self._at += len(wanted)
                return wanted
            position = max(position - len(piece), 0)
        return b""

    def tell(self) -> int:
        return self._at

    def seek(self, offset: int, whence: int) -> int:
        position = offset + (0, self._at, sum(map(len, self._pieces)))[whence]
        if not 0 <= position < 1 << 62:  # a damaged offset; PyAV would print an exception
            return -1
        self._at = position
        return position


def _check_not_truncated(content: Content, file: BinaryIO) -> None:
    name, size, head = content.name, content.size, content.head.ljust(32, b"\0")
    if head.startswith(b"OggS"):
        file.seek(max(0, size - 65536))
        tail = file.read()
        page = tail[max(0, tail.rfind(b"OggS\0")) :].ljust(27, b"\0")
        if len(page) < 27 + page[26] + sum(page[27 : 27 + page[26]]):
            raise MediaError(f"{name} is truncated: it ends in the middle of a page")
    for packet, mark in TRANSPORT_PACKETS:
        if head[mark::packet].startswith(b"G" * 5) and (rest := size % packet):
            file.seek(size - rest + mark)
            if file.read(1) in b"G":  # and not a recorder's padding
                raise MediaError(f"{name} is truncated: it ends in the middle of a packet")
    if (stated := _mp4_size(file) if head[4:8] == b"ftyp" else _matroska_size(head)) <= size:
        stated = declared_size(head)
        if stated <= size + 64 or any(stated in sizes for sizes in UNKNOWN_SIZES):  # some count the header twice
            return
    raise MediaError(f"{name} is truncated: it has {size:,} of its {stated:,} bytes")


def declared_size(head: bytes) -> int:
    """Returns the file size that the header declares, or 0."""
    if head[:4] + head[8:11] in (b"RIFFWAV", b"RIFFAVI", b"FORMAIF"):
        layout, size_offset = "<I" if head.startswith(b"RIFF") else ">I", 4
    elif head.startswith((b"RF64", b"riff")):  # the two kinds of WAV that can pass 4 GiB
        layout, size_offset = "<q", 20 if head.startswith(b"RF64") else 16
    elif head.startswith(ASF_SIGNATURE) and (size_offset := head[:-48].find(b"\xa1\xdc\xab\x8c")) > 0:
        layout, size_offset = "<q", size_offset + 40
    elif head.startswith(b"caff") and (size_offset := head[:-12].find(b"data")) > 0:
        layout, size_offset = ">q", size_offset + 4
    elif head.startswith(b".snd"):
        layout, size_offset = ">I", 8
    else:
        return 0
    return int(struct.unpack_from(layout, head, size_offset)[0])


def _matroska_size(head: bytes) -> int:
    """Returns the size that a Matroska header declares; 0 for a live recording or another format."""
    if not (found := re.match(rb"\x1a\x45\xdf\xa3.{1,64}?\x18\x53\x80\x67(.{8})", head, re.DOTALL)):
        return 0
    length = min(9 - found[1][0].bit_length(), 8)  # a number's leading zeros count its bytes
    unknown = (1 << 7 * length) - 1
    size = int.from_bytes(found[1][:length]) & unknown
    return 0 if size == unknown else found.start(1) + length + size


def _mp4_size(file: BinaryIO) -> int:
    """Where the last box of frames or of their index ends. Cameras append data of their own after it."""
    end = needed = 0
    for _ in range(MAX_MP4_BOXES):
        file.seek(end)
        size, kind, long_size = struct.unpack(">I4sQ", file.read(16).ljust(16, b"\0"))
        if not 8 <= (size := long_size if size == 1 else size) < 1 << 42 or not kind.isalnum():
            break
        end += size
        needed = end if kind in (b"mdat", b"moov", b"moof") else needed
    return needed
