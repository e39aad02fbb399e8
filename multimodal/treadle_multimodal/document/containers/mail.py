"""Mail in MIME, as in .eml and mbox files: its main headers and its body as one page, and its attachments."""

import codecs
import email.policy
import itertools
import mimetypes
import re
from collections.abc import Iterator
from email.errors import CloseBoundaryNotFoundDefect
from email.message import Message
from email.parser import BytesParser
from typing import Any

from treadle_multimodal.document.containers.unpacking import Attachment, UniqueNames, UnpackState
from treadle_multimodal.document.office import read_office
from treadle_multimodal.document.sections import Section
from treadle_multimodal.document.text import decode_text, detect_encoding, starts_as_text
from treadle_multimodal.image.picture import picture_format
from treadle_multimodal.io.file_bytes import HEAD_BYTES, Content
from treadle_types.errors import MediaError

SHOWN_HEADERS = "From", "To", "Cc", "Bcc", "Reply-To", "Date", "Subject"
HEADER_LABELS = {"Date": "Mail sent"}  # or a model takes it for the date of the invoice that the mail carries
HEADER_BLOCK = re.compile(rb"(?:\xef\xbb\xbf)?\s*(?:From .*\n)?((?:[!-9;-~]+:.*(?:\n|$)(?:[ \t].*(?:\n|$))*)+)")
# What only a mail program writes. Text that was typed or pasted under "From:" and "To:" is read as it is.
PROGRAM_HEADER = re.compile(
    rb"^(mime-version: *1|content-type: *\w+/|received: *(from|by)\s|(message-id|return-path):\s*<|dkim-signature:"
    rb"|(subject|from):.*=\?[\w-]+\?[bq]\?)",
    re.IGNORECASE | re.MULTILINE,
)
MBOX_SEPARATOR = re.compile(rb"^From \S+ +\w{3} \w{3} .*\d{4}\r?\n(?=[!-9;-~]+:)", re.MULTILINE)
BODY_TYPES = "text/plain", "text/html", "text/rtf"
BODY_PARTS, MAX_MULTIPART_DEPTH = 16, 32  # parts that are no attachments; a usual mail has 4, and nests 3 deep
MAX_HEADER_LENGTH = 16_000  # the standard library decodes a header in quadratic time


def is_mail(head: bytes) -> bool:
    block = HEADER_BLOCK.match(b"\n".join(head.splitlines()))
    return bool(block and PROGRAM_HEADER.search(block[1]))


def read_mail(content: Content, unpacking: UnpackState) -> Iterator[Section | Attachment | str]:
    """Yields the headers and body, the attachments, and notices. Each mail of a mailbox is an attachment."""
    if len(content.data) * 0.7 > unpacking.bytes_left:  # base64 holds a little more than this share
        raise unpacking.too_large()
    mails = MBOX_SEPARATOR.split(content.data, unpacking.policy.max_attachments + 1)
    if len(mails) > 2 and not mails[0]:
        unpacking.count(len(mails) - 1, len(content.data))
        yield from (Attachment(f"mail {number}.eml", data) for number, data in enumerate(mails[1:], 1))
        return
    message, mail = _parse(content.data, unpacking), _MailReader(content.name, unpacking)
    mail.add(message)
    headers = (
        f"{HEADER_LABELS.get(name, name)}: {_decoded(', '.join(values))}"
        for name in SHOWN_HEADERS
        if (values := message.get_all(name))
    )
    yield Section(None, ["\n".join(headers), *mail.body])
    yield from mail.attachments
    yield from mail.notices


class _Part(Message):
    """A part that leaves a mail inside it unparsed, so that it is an attachment like any other."""

    depth = 0

    def get_content_maintype(self) -> str:
        kind = super().get_content_maintype()
        return "application" if kind == "message" else kind

    def get_content_type(self) -> str:
        kind = super().get_content_type()
        return "text/x-delivery-status" if kind == "message/delivery-status" else kind

    def attach(self, payload: Any) -> None:
        payload.depth = self.depth + 1
        if payload.depth > MAX_MULTIPART_DEPTH:
            raise ValueError(f"its parts are nested deeper than the limit of {MAX_MULTIPART_DEPTH}")
        super().attach(payload)


class _TextHeaders(email.policy.Compat32):
    """Gives each header as one line of text. The newer policy raises errors for some malformed headers."""

    def header_fetch_parse(self, name: str, value: str) -> str:
        data = re.sub(r"[\r\n]\s*", " ", _shortened(value).strip()).encode("ascii", "surrogateescape")
        return data.decode("ascii" if data.isascii() else detect_encoding(data) or "latin-1", "replace")


def _parse(data: bytes, unpacking: UnpackState) -> Message:
    parts = itertools.count(unpacking.files - BODY_PARTS)

    def new_part(policy: Any = None) -> Message:
        if next(parts) > unpacking.policy.max_attachments:
            raise unpacking.too_many_files()
        return _Part(policy)

    return BytesParser(new_part, policy=_TextHeaders()).parsebytes(data.removeprefix(codecs.BOM_UTF8).lstrip())


def _decoded(header: str) -> str:
    """Decodes the words that a header has in base64 or quoted-printable."""
    return " ".join(email.policy.default.header_factory("Subject", _shortened(header)).split())


def _shortened(header: str) -> str:
    return header if len(header) <= MAX_HEADER_LENGTH else f"{header[:MAX_HEADER_LENGTH]} [cut short]"


class _MailReader:
    """Sorts a mail's parts into its body and its attachments."""

    def __init__(self, name: str, unpacking: UnpackState) -> None:
        self._name, self._unpacking, self._names = name, unpacking, UniqueNames()
        self.body: list[str | bytes] = []
        self.attachments: list[Attachment] = []
        self.notices: list[str] = []

    def add(self, part: Any, is_related: bool = False) -> None:
        if any(isinstance(defect, CloseBoundaryNotFoundDefect) for defect in part.defects):
            self.notices.append(f"{self._name} is a truncated mail: its end is missing")
        if not part.is_multipart():
            self._add_leaf(part, is_related)
        elif part.get_content_subtype() == "alternative":
            self._add_alternatives(part.get_payload(), is_related)
        else:
            is_signed = part.get_content_subtype() == "signed"
            for child in part.get_payload():
                if is_signed and child.get_content_subtype().endswith("-signature"):
                    continue
                self.add(child, is_related or part.get_content_subtype() == "related")

    def _add_alternatives(self, parts: list[Any], is_related: bool) -> None:
        """The last form that has text is the one that a mail program shows. HTML also keeps its tables."""
        has_text = False
        for part in reversed(parts):
            start = len(self.body)
            if not (has_text and _is_body(part)):
                self.add(part, is_related)
            has_text |= any(isinstance(block, str) and block.strip() for block in self.body[start:])

    def _add_leaf(self, part: Any, is_related: bool) -> None:
        data = part.get_payload(decode=True) or b""
        self._unpacking.count(files=not _is_body(part), size=len(data))
        if _is_body(part):
            self._add_body(part, data)
        elif is_related and part.get_content_disposition() != "attachment" and picture_format(data):
            self.body.append(data)
        else:
            kind = part.get_content_type()
            name = _decoded(part.get_filename("")) or f"attachment{mimetypes.guess_extension(kind) or ''}"
            if kind.startswith("text/") and not self._unpacking.encoding and starts_as_text(data[:HEAD_BYTES]):
                data = (_in_declared_charset(part, data) or "").encode() or data
            self.attachments.append(Attachment(self._names.add(re.sub(r"[/\\]", "_", name)), data))

    def _add_body(self, part: Any, data: bytes) -> None:
        name, kind = f"the body of {self._name}", part.get_content_type()
        try:
            if kind == "text/rtf":
                self._add_formatted(data, name)
                return
            text = _in_declared_charset(part, data) or decode_text(data, name, self._unpacking.encoding, self.notices)
            if kind == "text/html" and text.strip():
                self._add_formatted(text, name)
            else:
                self.body.append("\n".join(text.strip().splitlines()))
        except MediaError as error:
            self.notices.append(str(error))

    def _add_formatted(self, source: bytes | str, name: str) -> None:
        body = read_office(source, name, self._unpacking.policy)
        self.body += [block for section in body.sections for block in section.blocks]
        self.notices += body.notices


def _is_body(part: Any) -> bool:
    lacks_boundary = part.get_content_maintype() == "multipart" and not part.is_multipart()  # so it has only text
    is_text = part.get_content_type() in BODY_TYPES or lacks_boundary
    return is_text and part.get_content_disposition() != "attachment" and not part.get_filename()


def _in_declared_charset(part: Any, data: bytes) -> str | None:
    """The part's text, or None if it names no charset that it is valid in."""
    try:
        charset = codecs.lookup(part.get_content_charset("")).name
        text = data.decode("cp1252" if charset == "iso8859-1" else charset)  # as mail programs and browsers take it
        return text.encode().decode()  # UTF-7 can name half of a surrogate pair
    except (LookupError, ValueError):
        return None
