"""Makes archives, mail and PDFs that hold other files."""

import io
import struct
import zipfile
from email.message import EmailMessage

import pypdf

END, FREE, FAT_SECTOR = 0xFFFFFFFE, 0xFFFFFFFF, 0xFFFFFFFD


def zipped(files, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(file := io.BytesIO(), "w", method) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return file.getvalue()


def message(body="See attached.", files=(), **content):
    mail = EmailMessage()
    mail["From"], mail["Subject"] = "Ann <ann@example.com>", "Invoice"
    mail.set_content(body, **content)
    for name, data in files:
        mail.add_attachment(data, "application", "octet-stream", filename=name)
    return mail


def with_attachments(data, files, password=None):
    writer = pypdf.PdfWriter(clone_from=io.BytesIO(data))
    for name, attached in files:
        writer.add_attachment(name, attached)
    if password:
        writer.encrypt(password, algorithm="AES-128")
    writer.write(file := io.BytesIO())
    return file.getvalue()


def msg_storage(values, header_bytes=8, **children):
    """An Outlook mail, recipient or attachment, from its properties by number."""
    streams, table = {}, bytes(header_bytes)
    for key, value in values.items():
        if isinstance(value, int):
            table += struct.pack("<HH4xQ", 0x0040 if value >> 32 else 0x0003, key, value)
        else:
            kind = {str: 0x001F, bytes: 0x0102, bytearray: 0x001E, dict: 0x000D}[type(value)]
            streams[f"__substg1.0_{key:04X}{kind:04X}"] = value.encode("utf-16-le") if kind == 0x001F else value
    for kind, storages in children.items():
        streams |= {f"__{kind}_version1.0_#{number:08X}": storage for number, storage in enumerate(storages)}
    return streams | {"__properties_version1.0": table}


def compound_file(root):
    """An OLE file from nested dictionaries of streams, each under 4,096 bytes."""
    entries, small, small_chains = [], bytearray(), []

    def chain(table, size, unit):
        start, count = len(table), -(-size // unit)
        table += [*range(start + 1, start + count), END] if count else []
        return start if count else END

    def add(name, value):
        entries.append(entry := {"name": name, "right": FREE, "child": FREE, "start": END, "size": 0, "kind": 1})
        if isinstance(value, dict):
            last, link = entry, "child"
            for item in value.items():
                last[link] = len(entries)
                last, link = add(*item), "right"
        else:
            entry |= {"kind": 2, "start": chain(small_chains, len(value), 64), "size": len(value)}
            small.extend(value + bytes(-len(value) % 64))
        return entry

    def numbers(table):
        return struct.pack(f"<{len(table)}I", *table) + b"\xff" * (-4 * len(table) % 512)

    fat = [FAT_SECTOR]
    add("Root Entry", root).update(kind=5, start=chain(fat, len(small), 512), size=len(small))
    directory = b"".join(
        struct.pack("<64sHBBIII36xIQ", name.encode("utf-16-le"), 2 * len(name) + 2, kind, 1, FREE, right, child, *place)
        for name, right, child, *place, kind in map(dict.values, entries)
    )
    small_fat = numbers(small_chains)
    starts = chain(fat, len(directory), 512), 4096, chain(fat, len(small_fat), 512), len(small_fat) // 512
    header = bytes.fromhex("d0cf11e0a1b11ae1") + struct.pack("<16x5H10xII4x5I", 62, 3, 0xFFFE, 9, 6, 1, *starts, END, 0)
    parts = header + numbers([0])[:436], numbers(fat), bytes(small), directory, small_fat
    return b"".join(part + bytes(-len(part) % 512) for part in parts)
