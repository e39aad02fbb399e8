"""The limits on what is unpacked, which nested files share."""

import io
import json
import struct
import subprocess
import sys
import zipfile
import zlib

import pypdf
import pytest
from pypdf.generic import NameObject

from tests.multimodal.containers import message, with_attachments, zipped
from tests.multimodal.document.office.samples import opendocument
from tests.multimodal.document.office.test_sheets import repeated
from tests.multimodal.image.test_pictures import png_header
from tests.multimodal.samples import pdf
from treadle_multimodal import MediaPolicy, load
from treadle_types.errors import MediaError
from treadle_types.media import Media

GIGABYTE = 1 << 30
EXTRACT_UNDER_A_CAP = """
import resource, sys
resource.setrlimit(resource.RLIMIT_DATA, (900 << 20, 900 << 20))  # the decoders' processes inherit it
from treadle.cli import main, models
from treadle.cores.loading import open_core
from treadle.testing import Scripted
models.open_core = lambda name, media_policy, **options: open_core(Scripted([{"word": "core"}] * 100), **options)
sys.exit(main("extract inbox --schema schema.json --reader none".split()))
"""


def deflated_zeros(megabytes):
    """A Deflate stream with no header, made by repeating one block."""
    packer = zlib.compressobj(wbits=-15)
    return (packer.compress(bytes(1 << 20)) + packer.flush(zlib.Z_FULL_FLUSH)) * megabytes + packer.flush()


def zip_of_zeros(name, claimed_size, others=()):
    data = bytearray(zipped({name: deflated_zeros(1024), **dict(others)}, zipfile.ZIP_STORED))
    for start in 8, data.index(b"PK\1\2") + 10:  # its two headers
        struct.pack_into("<H", data, start, zipfile.ZIP_DEFLATED)
        struct.pack_into("<I", data, start + 14, claimed_size)
    return bytes(data)


def pdf_of_zeros():
    writer = pypdf.PdfWriter(clone_from=io.BytesIO(pdf("Cover")))
    stream = writer.add_attachment("a.txt", b"x\x9c" + deflated_zeros(1024)).pdf_object["/EF"]["/F"]
    stream[NameObject("/Filter")] = NameObject("/FlateDecode")
    writer.write(file := io.BytesIO())
    return file.getvalue()


def nested(depth, wrap=lambda data: zipped({"a": data})):
    return wrap(nested(depth - 1, wrap)) if depth else b"core"


def mailed(data):
    return message(files=[("a", data)]).as_bytes()


@pytest.mark.parametrize("isolated", [False, True])
@pytest.mark.parametrize(
    ("limit", "enough", "too_little", "cause"),
    [
        ("max_depth", 3, 2, "nested deeper than the limit of 2"),
        ("max_attachments", 6, 5, "more than the limit of 5 files"),
        ("max_pages", 5, 4, "more than the limit of 4 pages"),
        ("max_unpacked_bytes", 40_000, 25_000, "unpacks to more than the limit of 25,000 bytes"),
    ],
)
def test_nested_files_share_each_limit(limit, enough, too_little, cause, isolated):
    inner = [with_attachments(pdf(text), [("a.txt", text.encode() * 8000)]) for text in "AB"]
    mail = message(files=[(f"{n}.zip", zipped({"a.pdf": data})) for n, data in enumerate(inner)]).as_bytes()
    assert len(load(Media(mail), MediaPolicy(isolated=isolated, **{limit: enough})).parts) == 5
    with pytest.raises(MediaError, match=f"^the given bytes [a-z ]*{cause}"):
        load(Media(mail), MediaPolicy(isolated=isolated, **{limit: too_little}))


def containers_past_a_limit():
    one = zipped({"a": ""})
    start, end = one.index(b"PK\1\2"), one.index(b"PK\5\6")
    directory = one[start:end] * 1_000_000
    crowded = one[:start] + directory + b"PK\5\6" + struct.pack("<4x2H2IH", 1, 1, len(directory), start, 0)
    multipart = b"MIME-Version: 1.0\nContent-Type: multipart/mixed; boundary=b\n\n"
    return [
        (zip_of_zeros("a.txt", GIGABYTE), "unpacks to more than the limit of 268,435,456 bytes"),
        (mailed(zip_of_zeros("a.txt", GIGABYTE)), "unpacks to more than the limit"),
        (zip_of_zeros("a.txt", 10), "a.txt is damaged"),
        (zip_of_zeros("word/document.xml", GIGABYTE, {"[Content_Types].xml": "<Types/>"}), "unpacks to more than"),
        (zip_of_zeros("[Content_Types].xml", 10, {"word/document.xml": "<a/>"}), "is damaged"),
        (pdf_of_zeros(), "unpacks to more than the limit"),
        (crowded, "more than the limit of 2,048 files"),
        (multipart + b"--b\n\nx\n" * 1_000_000, "more than the limit of 2,048 files"),
        (nested(9), "nested deeper than the limit of 8"),
        (nested(9, mailed), "nested deeper than the limit of 8"),
        (b"".join(multipart.replace(b"=b", b"=%d" % n) + b"--%d\n" % n for n in range(2000)), "nested deeper"),
    ]


def office_files_past_a_limit():
    def sheet(rows):
        return opendocument("spreadsheet", f"<table:table>{rows}</table:table>")

    def with_parts(parts):
        return zipped({"[Content_Types].xml": "<Types/>", "word/document.xml": "<a/>", **parts})

    entities = "".join(f'<!ENTITY e{n + 1} "{f"&e{n};" * 10}">' for n in range(10))
    excel_xml = b'<Workbook xmlns="urn:schemas-microsoft-com:office:spreadsheet">'
    return [
        (sheet(repeated(10**6, 10**4, "<text:p>a</text:p>")), "limit of 1,000,000 cells"),
        (sheet(repeated(500, 500, f"<text:p>{'a' * 100_000}</text:p>")), "limit of 64,000,000 characters"),
        (with_parts(dict.fromkeys(map(str, range(10_000)), "")), "limit of 10,000 parts"),
        (zip_of_zeros("word/document.xml", 200 << 20, {"[Content_Types].xml": "<Types/>"}), "bytes of XML"),
        (with_parts({"a.xml": b"<a/>" * 6_000_000}), "limit of 6,000,000 XML tags"),
        (excel_xml + b"<a/>" * 6_000_000, "limit of 6,000,000 XML tags"),
        (with_parts({"a.xml": f'<!DOCTYPE a [<!ENTITY e0 "a">{entities}]><a>&e10;</a>'}), "declares XML entities"),
        (rb"{\rtf1" + b"{}" * 3_000_000 + b"}", "limit of 3,000,000 control words"),
        (rb"{\rtf1" + b"{" * 2000, "limit of 1,000 groups"),
        (rb"{\rtf1 " + b"a" * 16_000_000 + b"}", "limit of 16,000,000 characters"),
        (b"<html>" + b"<br>" * 3_000_000, "limit of 3,000,000 tags"),
        (b"<html>" + b"<div>" * 20_000, "limit of 10,000 blocks"),
        (b"<html>" + b"<table><tr><td>" * 300, "limit of 200 tables"),
        (styled(5000, 50_000), "limit of 200,000,000 for its style rules"),
        (styled(200, 30_000), "limit of 5,000,000 uses of style rules"),
    ]


def styled(rules, tags):
    style = "".join(f"p:not(.c{number}) {{display: none}}" for number in range(rules))
    return f"<html><style>{style}</style>{'<p>' * tags}".encode()


def test_a_file_past_each_limit_is_refused_under_a_cap_on_memory_and_the_others_go_on(tmp_path):
    (inbox := tmp_path / "inbox").mkdir()
    (tmp_path / "schema.json").write_text('{"type": "object", "properties": {"word": {"type": "string"}}}')
    files = [*containers_past_a_limit(), *office_files_past_a_limit()]
    files += [(png_header(60000, 60000), "limit of 256 megapixels"), (pdf(*[""] * 2049), "2,048")]
    for number, (data, _) in enumerate(files):
        (inbox / f"{number:02} bad").write_bytes(data)
        (inbox / f"{number:02} good").write_bytes(nested(0 if number else 8))
    ran = subprocess.run([sys.executable, "-c", EXTRACT_UNDER_A_CAP], cwd=tmp_path, capture_output=True, text=True)
    rows = [json.loads(line) for line in ran.stdout.splitlines()]
    assert (ran.returncode, len(rows)) == (1, 2 * len(files)), ran.stderr
    for bad, good, (_, cause) in zip(rows[::2], rows[1::2], files, strict=True):
        assert cause in bad["error"] and good["data"] == {"word": "core"}
