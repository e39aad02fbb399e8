"""Every type of file through `treadle.read`: what is read from it, and where each page says that it comes from."""

import io
import zipfile
from pathlib import Path

import pypdf
import pytest
import pyzipper

import treadle
from tests.multimodal.containers import message, with_attachments, zipped
from tests.multimodal.samples import pdf, recording, tone
from treadle import Document, MediaError
from treadle_multimodal import MediaPolicy, load, locate

AWKWARD = Path(__file__).parents[2] / "multimodal/awkward"
LOCKED = (AWKWARD / "locked.pdf").read_bytes()


def read(source, **options):
    return treadle.read(source, reader="none", **options)


def places(contents):
    return [(page.attachment, page.number, page.text) for page in contents.pages]


@pytest.mark.parametrize(
    ("name", "wanted", "unwanted"),
    [
        ("locked.pdf", ["Invoice"], []),
        ("with-attachment.pdf", ["Attachment factur-x.xml, page 1:\nInvoice: ID=E-500"], []),
        ("mail.eml", ["Subject: Your invoice\n\nPlease find our invoice attached.", "E-500"], ["====", "base64"]),
        ("invoice.docx", ["D-100"], []),
        ("invoice.xlsx", ["Sheet ", "X-200"], []),
        ("two.zip", ["E-500", "Z-999"], []),
        ("invoice.html", ["H-300", " | "], ["{", "<"]),
        ("windows.csv", ["Müller GmbH | C-400", "1.234,56 €"], []),
    ],
)
def test_awkward_files_are_read_by_their_content(name, wanted, unwanted):
    contents = read((AWKWARD / name).read_bytes(), password="paper")
    assert [text for text in wanted + unwanted if text in contents.text] == wanted
    assert list(contents.notices) == ["the given bytes is not in UTF-8, and was read as Windows-1252"] * (
        ".csv" in name
    )


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1252", "Total: £12.50"),
        ("cp1252", "Straße 5\nGröße: 12 €"),
        ("cp1252", "plain\n" * 50_000 + "Société Générale"),
        ("cp1250", "Dodavatel: Dvořák s.r.o. částka 12 Kč"),
        ("cp1251", "Итого: 500"),
        ("cp932", "㈱髙橋商店 ①りんご 100円"),
        ("gbk", "发票\n北京科技有限公司"),
        ("cp950", "發票\n台灣科技股份有限公司"),
        ("cp949", "청구서\n주식회사 한국"),
        ("utf-8", "5 € +AGE- ~{ab~}"),
        ("utf-8", "plain +AGE- ~{ab~}"),
        ("utf-8-sig", "Müller"),
        ("utf-16", "Müller"),
        ("utf-16-le", "Müller GmbH, total 12"),
    ],
    ids=lambda value: value[:12],
)
def test_text_is_read_as_it_was_saved(encoding, text):
    assert read(text.replace("\n", "\r\n").encode(encoding)).text == text


@pytest.mark.parametrize("start", [b"", b"From: a@example.com\nSubject: A\n\n"])
def test_a_guessed_encoding_is_named_as_utf8_with_a_bad_byte_also_gets_one(start):
    data = start + "Müller und Größe ".encode()
    assert not read(data).notices and not read(data + b"\xe9 x", encoding="cp1252").notices
    [notice] = read(data + b"\xe9 x").notices
    assert "is not in UTF-8, and was read as" in notice


def test_a_stray_nul_does_not_make_text_binary():
    assert read(b"Total\0 12\n" + b"more text\n" * 20).text.startswith("Total 12\n")


def test_an_encoding_that_is_given_reaches_the_files_inside():
    archive = zipped({"a.txt": "Größe".encode("mac_roman"), "b.pdf": pdf("B-2")})
    assert places(read(archive, encoding="mac_roman")) == [("a.txt", 1, "Größe"), ("b.pdf", 1, "B-2")]


def test_files_inside_files_are_named_by_their_paths():
    inner = message(files=[("a.pdf", pdf("A-1", "A-2")), ("a.pdf", pdf("A-3"))])
    files = {"z.txt": "last", "in/m.eml": inner.as_bytes(), "__MACOSX/._z.txt": "x", "in/.DS_Store": "x", "dir/": ""}
    contents = read(archive := zipped(files))
    assert places(contents)[1:] == [
        ("in/m.eml/a.pdf", 1, "A-1"),
        ("in/m.eml/a.pdf", 2, "A-2"),
        ("in/m.eml/a (2).pdf", 1, "A-3"),
        ("z.txt", 1, "last"),
    ]
    assert "\n\nAttachment in/m.eml/a.pdf, page 2:\nA-2\n\n" in contents.text and contents.pages[1].words

    one = Document(archive, attachment="in/m.eml/a.pdf", pages=2)
    assert [page.text for page in load(one)] == ["A-2"] and places(read(one)) == [("in/m.eml/a.pdf", 2, "A-2")]
    assert [page.text for page in read(archive, pages=1).pages][1:] == ["A-1", "A-3", "last"]
    with pytest.raises(MediaError, match=r"in/m.eml has no attachment 'b.pdf'"):
        read(Document(archive, attachment="in/m.eml/b.pdf"))


def test_a_file_that_cannot_be_read_is_a_notice_and_the_rest_is_read():
    files = {"a.bin": bytes(range(256)), "b.pdf": pdf("B")[:-99], "c.pdf": LOCKED, "d.wav": recording(tone(0.1))}
    contents = read(zipped(files | {"e.txt": "", "f.zip": b"PK\3\4 cut", "g.txt": "good"}))
    assert places(contents) == [("g.txt", 1, "good")]
    causes = "a.bin is neither", "b.pdf is a truncated", "give its password", "recording", "empty", "f.zip is a damaged"
    assert all(cause in notice for cause, notice in zip(causes, contents.notices, strict=True))
    with pytest.raises(MediaError, match=r"holds nothing that can be read: .*a.txt is compressed by a method"):
        read(zipped({"a.txt": "text"}, zipfile.ZIP_BZIP2))


def test_one_password_opens_an_archive_and_the_files_in_it(tmp_path):
    with pyzipper.AESZipFile(path := tmp_path / "a.zip", "w", encryption=pyzipper.WZ_AES) as archive:
        archive.setpassword(b"paper")
        archive.writestr("a.pdf", LOCKED)
        archive.writestr("b.pdf", with_attachments(pdf("B"), [("c.txt", b"secret")], "paper"))
    assert [page.attachment for page in read(path, password="paper").pages] == ["a.pdf", "b.pdf", "b.pdf/c.txt"]
    assert read(path / "a.pdf", password="paper").text == read(LOCKED, password="paper").text
    for password, cause in (None, "give its password"), ("stone", "the password is wrong"):
        with pytest.raises(MediaError, match=f"a.zip/a.pdf is encrypted.*{cause}"):
            read(path, password=password)


@pytest.mark.parametrize(("name", "encoding"), [("März.txt", "cp850"), ("Счет.txt", "cp866"), ("Müller.txt", "utf-8")])
def test_names_in_an_archive_are_read_in_the_encoding_of_the_system_that_made_it(name, encoding):
    stand_in = "x" * len(name.encode(encoding))
    archive = zipped({stand_in: "text"}).replace(stand_in.encode(), name.encode(encoding))
    assert places(read(archive)) == [(name, 1, "text")]


@pytest.mark.parametrize("isolated", [False, True])
def test_a_path_may_lead_through_archives_under_the_same_rules_as_a_file(tmp_path, isolated):
    (allowed := tmp_path / "allowed").mkdir()
    for folder in tmp_path, allowed:
        (folder / "a.zip").write_bytes(zipped({"../up.txt": "up", "in\\b.zip": zipped({"c.txt": "deep"})}))
    (allowed / "link.zip").symlink_to(tmp_path / "a.zip")
    policy = MediaPolicy(files=allowed, isolated=isolated)
    assert [locate(f"a.zip/{path}", policy).data for path in ("up.txt", "in/b.zip/c.txt")] == [b"up", b"deep"]
    for outside in "../a.zip/up.txt", "link.zip/up.txt", "a.zip/../../a.zip/up.txt":
        with pytest.raises(MediaError, match="not a file under the folder"):
            locate(outside, policy)
    with pytest.raises(MediaError, match="No such file"):
        locate("a.zip/none.txt", policy)


def test_a_pdfs_attachments_follow_its_pages_and_xml_loses_its_tags():
    xml = b"""<?xml version="1.0"?><r:Invoice xmlns:r="urn:x">
        <r:Seller><r:Name>Mill &amp; Co</r:Name>
        <r:Address><r:City>Bonn</r:City><r:Zip>53111</r:Zip></r:Address></r:Seller>
        <r:Total currency="EUR">12.00</r:Total></r:Invoice>"""
    entity = b'<!DOCTYPE a [<!ENTITY e "expanded">]><a>&e;</a>'
    data = with_attachments(pdf("Cover"), [("a.pdf", pdf("A")), ("b.xml", xml), ("c.xml", xml), ("d", entity)])
    lines = "Invoice.Seller: Name=Mill & Co\nSeller.Address: City=Bonn, Zip=53111\nInvoice: Total=12.00 (currency EUR)"
    assert places(read(data)) == [(None, 1, "Cover"), ("a.pdf", 1, "A"), ("b.xml", 1, lines), ("d", 1, entity.decode())]
    assert not read(data).notices
    only_pages = read(data, pages=1)
    assert only_pages.text == "Cover" and "has attachments, which were not read: 'a.pdf'" in only_pages.notices[0]


def test_a_file_that_is_pinned_to_a_page_is_read():
    writer = pypdf.PdfWriter(clone_from=io.BytesIO(pdf("Cover")))
    file = writer.add_attachment("note.txt", b"pinned").pdf_object
    del writer.root_object["/Names"]
    writer.add_annotation(0, {"/Type": "/Annot", "/Subtype": "/FileAttachment", "/Rect": [9, 9, 20, 20], "/FS": file})
    writer.write(data := io.BytesIO())
    assert places(read(data))[1:] == [("note.txt", 1, "pinned")]


def test_a_short_text_may_have_fields_padded_with_nul():
    assert read("Müller GmbH\0\0\nTotal 12.50".encode()).text == "Müller GmbH\nTotal 12.50"
