"""The formats of documents other than PDFs and pictures, each with its reader. Readers run in a subprocess.

To add a format, write a module in this folder that yields a `Section` for each page, and a string for each notice. If
the format is text, call it in `_read_text`, with the decoded text. Otherwise call it in `_read`, and add its first
bytes to `SIGNATURE`.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from treadle_multimodal.document import office
from treadle_multimodal.document.containers.archive import ZIP_SIGNATURE, count_office_size, is_archive, read_archive
from treadle_multimodal.document.containers.mail import is_mail, read_mail
from treadle_multimodal.document.containers.outlook import is_outlook, read_outlook
from treadle_multimodal.document.containers.unpacking import Attachment, LimitError, UnpackState
from treadle_multimodal.document.office.detection import BIFF_SIGNATURE, OLE_SIGNATURE
from treadle_multimodal.document.sections import Section, SectionedDocument
from treadle_multimodal.document.text import decode_text
from treadle_multimodal.io.file_bytes import HEAD_BYTES, Content
from treadle_multimodal.io.memo import cached_probe
from treadle_multimodal.io.policy import MediaPolicy, one_line
from treadle_types.errors import MediaError

ReaderOutput: TypeAlias = Section | Attachment | str  # a page, a file inside, or a notice
Reader: TypeAlias = Callable[[Content, UnpackState], Iterator[ReaderOutput]]

SIGNATURE = b"|".join([ZIP_SIGNATURE, OLE_SIGNATURE, BIFF_SIGNATURE, rb"\{\\rtf"])


def has_document_signature(head: bytes) -> bool:
    return bool(re.match(SIGNATURE, head)) or is_mail(head)


def _read(content: Content, unpacking: UnpackState) -> Iterator[ReaderOutput]:
    """The `Reader` for any document: it chooses the format's own by the file's content."""
    if is_mail(content.head):
        yield from read_mail(content, unpacking)
    elif is_archive(content, unpacking):
        yield from read_archive(content, unpacking)
    elif is_outlook(content):
        yield from read_outlook(content, unpacking)
    elif re.match(SIGNATURE, content.head):
        # An encrypted file shows its size only to its reader.
        policy = replace(unpacking.policy, max_bytes=min(unpacking.policy.max_bytes, unpacking.bytes_left))
        if re.match(ZIP_SIGNATURE, content.head):
            count_office_size(content, unpacking)
        yield from _found_in(office.read_office(content.data, content.name, policy, unpacking.password))
    else:
        yield from _read_text(content, unpacking)


def _read_text(content: Content, unpacking: UnpackState) -> Iterator[ReaderOutput]:
    notices: list[str] = []
    if not (text := decode_text(content.data, content.name, unpacking.encoding, notices)).strip():
        raise MediaError(f"{content.name} is empty")
    yield from notices
    if is_mail(text[:HEAD_BYTES].encode()):  # saved as UTF-16
        yield from read_mail(Content(content.name, text.encode()), unpacking)
    elif office.detect_xml_format(text) or office.is_html(text):
        yield from _found_in(office.read_office(text, content.name, unpacking.policy))
    else:
        yield Section(None, [office.read_delimited(text) or text])


def _found_in(document: SectionedDocument) -> list[ReaderOutput]:
    return [*document.sections, *document.notices]


def unpack(content: Content, unpacking: UnpackState, reader: Reader = _read) -> list[ReaderOutput]:
    """Reads one file, and none of those inside it. What it unpacks is added to the counts in `unpacking`."""
    state = unpacking.password, unpacking.encoding, unpacking.files, unpacking.size
    items = iter(cached_probe(_as_items, content, unpacking.policy, reader, content.name, unpacking.name, *state))
    found: list[ReaderOutput] = []
    pictures: list[bytes] = []
    for kind, value in items:
        if kind == "limit":
            raise LimitError(value)
        if kind == "counts":
            unpacking.files, unpacking.size = value
        elif kind == "picture":
            pictures.append(next(items).tobytes())
        elif kind == "section":
            name, blocks = value
            found.append(Section(name, [pictures[block] if isinstance(block, int) else block for block in blocks]))
        else:
            found.append(Attachment(value, next(items).tobytes()) if kind == "attachment" else value)
    return found


def _as_items(
    content: Content, policy: MediaPolicy, reader: Reader, name: str, outermost: str, *state: Any
) -> Iterator[Any]:
    """What a reader finds, in the forms that may leave its subprocess: JSON data, followed by any bytes as arrays."""
    unpacking = UnpackState(outermost, policy, *state)
    pictures: dict[bytes, int] = {}  # one may be shown on every slide
    try:
        for found in reader(content, unpacking):
            if isinstance(found, Section):
                for block in found.blocks:
                    if isinstance(block, bytes) and block not in pictures:
                        pictures[block] = len(pictures)
                        yield from (("picture", None), np.frombuffer(block, np.uint8))
                yield "section", [found.name, [pictures[b] if isinstance(b, bytes) else b for b in found.blocks]]
            elif isinstance(found, Attachment):
                yield "attachment", found.name
                yield np.frombuffer(found.data, np.uint8)
            else:
                yield "notice", found
    except LimitError as error:
        yield "limit", str(error)
    except MediaError:
        raise
    except MemoryError:
        raise MediaError(f"there is not enough memory to read {name}") from None
    except Exception as error:  # parsers raise errors of many unrelated types
        raise MediaError(f"{name} is damaged or truncated: {one_line(error)}") from error
    yield "counts", [unpacking.files, unpacking.size]
