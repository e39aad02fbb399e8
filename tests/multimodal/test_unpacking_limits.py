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
from tests.multimodal.samples import pdf
from treadle_multimodal import MediaPolicy, load
from treadle_types.errors import MediaError
from treadle_types.media import Media

GIGABYTE = 1 << 30
READ_UNDER_A_CAP = """
import json, resource, sys
import treadle
resource.setrlimit(resource.RLIMIT_DATA, (900 << 20, 900 << 20))
for path in sys.argv[1:]:
    try:
        print(json.dumps(treadle.read(path, reader="none").text))
    except treadle.MediaError as error:
        print(json.dumps(str(error)))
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


def test_files_past_the_default_limits_are_refused_under_a_cap_on_memory_and_the_next_is_read(tmp_path):
    one = zipped({"a": ""})
    start, end = one.index(b"PK\1\2"), one.index(b"PK\5\6")
    directory = one[start:end] * 1_000_000
    crowded = one[:start] + directory + b"PK\5\6" + struct.pack("<4x2H2IH", 1, 1, len(directory), start, 0)
    multipart = b"MIME-Version: 1.0\nContent-Type: multipart/mixed; boundary=b\n\n"
    files = [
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
        (nested(8), "core"),
    ]
    for number, (data, _) in enumerate(files):
        (tmp_path / str(number)).write_bytes(data)
    paths = [tmp_path / str(number) for number in range(len(files))]
    ran = subprocess.run([sys.executable, "-c", READ_UNDER_A_CAP, *paths], capture_output=True, text=True, check=True)
    for line, (_, wanted) in zip(ran.stdout.splitlines(), files, strict=True):
        assert wanted in json.loads(line)
