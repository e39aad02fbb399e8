"""Outlook's .msg files, which are turned into MIME and then read as any mail. [MS-OXMSG] describes the format."""

from __future__ import annotations

import base64
import codecs
import io
import struct
from collections.abc import Iterator
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from email.utils import encode_rfc2231, format_datetime
from enum import IntEnum
from typing import Any
from uuid import uuid4

from treadle_multimodal.document.containers.mail import read_mail
from treadle_multimodal.document.containers.unpacking import Attachment, UnpackState
from treadle_multimodal.document.sections import Section
from treadle_multimodal.document.text import detect_encoding
from treadle_multimodal.io.file_bytes import Content

PROPERTIES = "__properties_version1.0"  # the stream of fixed-size values, after a header whose size varies
MAIL_HEADER_BYTES, NESTED_MAIL_HEADER_BYTES, OTHER_HEADER_BYTES = 32, 24, 8
UNICODE, STRING8, BINARY, OBJECT = 0x001F, 0x001E, 0x0102, 0x000D  # the types of properties
RTF_HEADER_BYTES = 200  # in which RTF says whether it was made from plain text or HTML
MAX_RTF_BYTES = 4 << 20  # decoding is slow, so a larger body is read from its plain text, or else as any RTF file
RECIPIENT_HEADERS = {1: "To", 2: "Cc", 3: "Bcc"}
OTHER_ITEMS = {
    "IPM.Appointment": "an appointment",
    "IPM.Schedule.Meeting": "about a meeting",
    "IPM.Contact": "a contact",
    "IPM.DistList": "a list of contacts",
    "IPM.Task": "a task",
}
EPOCH = datetime(1601, 1, 1, tzinfo=UTC)
CODE_PAGES = {20127: "ascii", 20866: "koi8-r", 50220: "iso2022_jp", 51932: "euc_jp", 54936: "gb18030"} | {
    28590 + part: f"iso8859-{part}" for part in range(1, 16)
}  # those that Python does not know by their number


class MapiProperty(IntEnum):
    """The ids of the properties that are read."""

    MESSAGE_CLASS = 0x001A
    SUBJECT = 0x0037
    SUBMIT_TIME = 0x0039
    RECIPIENT_TYPE = 0x0C15
    SENDER_NAME = 0x0C1A
    SENDER_ADDRESS = 0x0C1F
    DELIVERY_TIME = 0x0E06
    BODY = 0x1000
    COMPRESSED_RTF = 0x1009
    HTML = 0x1013
    DISPLAY_NAME = 0x3001
    ADDRESS = 0x3003
    ATTACHED_DATA = 0x3701
    SHORT_FILENAME = 0x3704
    FILENAME = 0x3707
    MIME_TYPE = 0x370E
    CONTENT_ID = 0x3712
    SMTP_ADDRESS = 0x39FE
    HTML_CODE_PAGE = 0x3FDE
    CODE_PAGE = 0x3FFD
    SENDER_SMTP_ADDRESS = 0x5D01


def is_outlook(content: Content) -> bool:
    import olefile

    if not content.head.startswith(olefile.MAGIC):
        return False
    with olefile.OleFileIO(io.BytesIO(content.data)) as file:
        return bool(file.exists(PROPERTIES))


def read_outlook(content: Content, unpacking: UnpackState) -> Iterator[Section | Attachment | str]:
    """Yields what `read_mail` does for the same mail."""
    import olefile

    notices: list[str] = []
    with olefile.OleFileIO(io.BytesIO(content.data)) as file:
        # A copy of the counts, since the same bytes are counted again as MIME.
        mime = _as_mime(_Storage(file, file.root, [], MAIL_HEADER_BYTES, replace(unpacking)), 0, notices)
    yield from read_mail(Content(content.name, mime), unpacking)
    yield from (f"{content.name}: {notice}" for notice in notices)


class _Storage:
    """The properties of a mail, a recipient or an attachment."""

    def __init__(
        self, file: Any, entry: Any, path: list[str], header_bytes: int, unpacking: UnpackState, encoding: str = ""
    ) -> None:
        self._file, self._entry, self._path, self.unpacking = file, entry, path, unpacking
        table = self._stream(PROPERTIES)[header_bytes:]
        self.numbers: dict[int, int] = {
            key: value if kind == 0x0040 else value & 0xFFFFFFFF  # only a time fills its eight bytes
            for kind, key, value in struct.iter_unpack("<HH4xQ", table[: len(table) // 16 * 16])
        }
        self._encoding = self.charset(MapiProperty.CODE_PAGE) or encoding or unpacking.encoding or ""

    def charset(self, key: MapiProperty) -> str:
        number = self.numbers.get(key, 0)
        try:
            return codecs.lookup(CODE_PAGES.get(number, f"cp{number}")).name
        except LookupError:
            return ""

    def data(self, key: MapiProperty, kind: int = BINARY) -> bytes:
        return self._stream(_stream_name(key, kind))

    def text(self, *keys: MapiProperty) -> str:
        """The first of these that has a value."""
        for key in keys:
            if data := self.data(key, UNICODE):
                return data.decode("utf-16-le", "replace").rstrip("\0")
            if data := self.data(key, STRING8).rstrip(b"\0"):
                return data.decode(self._encoding or detect_encoding(data) or "cp1252", "replace")
        return ""

    def children(self, prefix: str, header_bytes: int = OTHER_HEADER_BYTES) -> Iterator[_Storage]:
        for entry in self._entry.kids:
            if entry.name.startswith(prefix):
                path = [*self._path, entry.name]
                yield _Storage(self._file, entry, path, header_bytes, self.unpacking, self._encoding)

    def _stream(self, name: str) -> bytes:
        if (entry := self._entry.kids_dict.get(name.lower())) is None:
            return b""
        self.unpacking.count(size=entry.size)  # streams may share sectors, so the file's own size is no bound
        data: bytes = self._file.openstream([*self._path, name]).read()
        return data


def _stream_name(key: MapiProperty, kind: int) -> str:
    return f"__substg1.0_{key:04X}{kind:04X}"


def _as_mime(mail: _Storage, depth: int, notices: list[str]) -> bytes:
    mail.unpacking.check_depth(depth)
    item = mail.text(MapiProperty.MESSAGE_CLASS)
    if kind := next((kind for prefix, kind in OTHER_ITEMS.items() if item.startswith(prefix)), None):
        notices.append(f'"{mail.text(MapiProperty.SUBJECT)}" is {kind}; its fields that a mail lacks were not read')
    signed = b""
    inline: list[bytes] = []
    attached: list[bytes] = []
    for attachment in mail.children("__attach_version1.0_"):
        mail.unpacking.count(files=1)
        name = (
            attachment.text(MapiProperty.FILENAME, MapiProperty.SHORT_FILENAME, MapiProperty.DISPLAY_NAME)
            or "attachment"
        )
        nested = next(
            attachment.children(_stream_name(MapiProperty.ATTACHED_DATA, OBJECT), NESTED_MAIL_HEADER_BYTES), None
        )
        if nested and nested.numbers:
            attached.append(_file_part(f"{name.removesuffix('.msg')}.msg", _as_mime(nested, depth + 1, notices)))
        elif item.endswith("MultipartSigned") and attachment.text(MapiProperty.MIME_TYPE) == "multipart/signed":
            signed = attachment.data(
                MapiProperty.ATTACHED_DATA
            )  # the body and the real attachments, as they were signed
        else:
            part = _file_part(name, attachment.data(MapiProperty.ATTACHED_DATA))
            (inline if attachment.text(MapiProperty.CONTENT_ID) else attached).append(part)
    headers = "".join(f"{name}: {' '.join(value.split())}\n" for name, value in _headers(mail) if value)
    body = _multipart("related", [signed or _body(mail), *inline])
    return headers.encode() + _multipart("mixed", [body, *attached])


def _headers(mail: _Storage) -> Iterator[tuple[str, str]]:
    sender = (
        mail.text(MapiProperty.SENDER_NAME),
        mail.text(MapiProperty.SENDER_SMTP_ADDRESS, MapiProperty.SENDER_ADDRESS),
    )
    yield "From", _mailbox(*sender)
    recipients: dict[str, list[str]] = {}
    for recipient in mail.children("__recip_version1.0_"):
        header = RECIPIENT_HEADERS.get(recipient.numbers.get(MapiProperty.RECIPIENT_TYPE, 1), "To")
        name, address = (
            recipient.text(MapiProperty.DISPLAY_NAME),
            recipient.text(MapiProperty.SMTP_ADDRESS, MapiProperty.ADDRESS),
        )
        recipients.setdefault(header, []).append(_mailbox(name, address))
    yield from ((header, ", ".join(mailboxes)) for header, mailboxes in recipients.items())
    if ticks := mail.numbers.get(MapiProperty.SUBMIT_TIME) or mail.numbers.get(MapiProperty.DELIVERY_TIME):
        yield "Date", format_datetime(EPOCH + timedelta(microseconds=ticks // 10))
    yield "Subject", mail.text(MapiProperty.SUBJECT)


def _mailbox(name: str, address: str) -> str:
    """Exchange's internal addresses, such as "/O=FIRM/CN=ANN", mean nothing to a reader."""
    is_shown = "@" in address and not address.startswith("/") and name != address
    return f"{name} <{address}>" if name and is_shown else name or address


def _body(mail: _Storage) -> bytes:
    plain = mail.text(MapiProperty.BODY).strip()
    forms = [_part("Content-Type: text/plain; charset=utf-8", plain.encode(errors="replace"))]
    if html := mail.data(MapiProperty.HTML).rstrip(b"\0"):
        forms.append(_part(f'Content-Type: text/html; charset="{mail.charset(MapiProperty.HTML_CODE_PAGE)}"', html))
    elif html := mail.text(MapiProperty.HTML).encode():
        forms.append(_part("Content-Type: text/html; charset=utf-8", html))
    elif (rtf := _rtf(mail, is_needed=not plain)) and not (plain and b"\\fromtext" in rtf[:RTF_HEADER_BYTES]):
        forms.append(_rtf_part(rtf))
    return _multipart("alternative", forms)


def _rtf(mail: _Storage, is_needed: bool) -> bytes:
    from compressed_rtf import decompress

    compressed = mail.data(MapiProperty.COMPRESSED_RTF)
    if len(compressed) > MAX_RTF_BYTES and not is_needed:
        return b""
    mail.unpacking.count(size=8 * len(compressed))  # the most that its compression achieves
    try:
        return bytes(decompress(compressed)).rstrip(b"\0") if compressed else b""
    except Exception:  # the library has no class of its own for damaged data
        if is_needed:
            raise
        return b""


def _rtf_part(rtf: bytes) -> bytes:
    from treadle_multimodal.document.office.rtf.encapsulated import encapsulated_html

    if b"\\fromhtml" in rtf[:RTF_HEADER_BYTES] and len(rtf) <= MAX_RTF_BYTES:
        return _part("Content-Type: text/html; charset=utf-8", encapsulated_html(rtf).encode())
    return _part("Content-Type: text/rtf", rtf)


def _file_part(name: str, data: bytes) -> bytes:
    disposition = f"Content-Disposition: inline; filename*={encode_rfc2231(name, 'utf-8')}"
    return _part(f"Content-Type: application/octet-stream\n{disposition}", data)


def _part(headers: str, data: bytes) -> bytes:
    return f"{headers}\nContent-Transfer-Encoding: base64\n\n".encode() + base64.encodebytes(data)


def _multipart(kind: str, parts: list[bytes]) -> bytes:
    boundary = uuid4().hex.encode()
    body = b"".join(b"--%s\n%s\n" % (boundary, part) for part in parts)
    return b"Content-Type: multipart/%s; boundary=%s\n\n%s--%s--\n" % (kind.encode(), boundary, body, boundary)
