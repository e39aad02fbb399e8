import io

import pytest
from msoffcrypto.format.ooxml import OOXMLFile

from tests.multimodal.document.office.samples import (
    SAVED,
    deck,
    edited,
    invoice,
    ledger,
    opendocument,
    paragraph,
    parts_of,
    png,
    run,
    shown,
    text,
    word,
    workbook,
    zipped,
)
from treadle_multimodal import MediaPolicy, load
from treadle_multimodal.document.office import detect_format, package, read_office
from treadle_types.errors import MediaError
from treadle_types.media import Media

INVOICE = """Northwind Paper Ltd
<(255, 0, 0)>
Invoice no | A-17
Due in 30 days

Item | Qty | Debit | Credit
Bolts | 10 | 20.00
Delivery | | | 5.00
Total | | 20.00 | 5.00

1. Pay by transfer
2. Quote the number
- No returns
Paid 4,250 1

VAT GB 123

Comment: Check this"""
LEDGER = """Northwind & Co
<(255, 0, 0)>
Code | Date | Debit | Credit | Rate
007 | 5 Mar 2024 | $1,234.57 | | 7.5%
Müller | | | ($5.00)

Total | | $1,234.57

Pay in 30 days

Comment: (E4) A refund
TRUE"""
DECK = """Offer

Number | A-17
<(255, 0, 0)>
Item | Debit | Credit
Delivery | | 5.00

Notes: Mention the discount
Chart:
| Sales
North | 12.5
South | 30"""
BUILT = {"invoice.docx": invoice, "ledger.xlsx": ledger, "deck.pptx": deck}
NAMES = [*BUILT, "invoice.odt", "ledger.xls", "ledger.ods", "deck.odp"]


def sample(name):
    return BUILT[name]() if name in BUILT else (SAVED / name).read_bytes()


@pytest.mark.parametrize("name", NAMES)
def test_a_format_is_detected_by_its_content(name):
    assert detect_format(sample(name)) == name.partition(".")[2]


@pytest.mark.parametrize("data", [b"", b"PK\x03\x04", zipped({"a.txt": "a"}), zipped({"a.docx": word("")})], ids=len)
def test_other_files_are_not_office_files(data):
    assert detect_format(data) is None


@pytest.mark.parametrize("name", ["invoice.docx", "invoice.odt"])
def test_a_text_document_is_read_as_it_is_shown(name):
    document = read_office(sample(name), "a")
    assert shown(document) == INVOICE
    assert document.notices == ["a: not read: 1 piece of hidden text"]


@pytest.mark.parametrize("name", ["ledger.xlsx", "ledger.xls", "ledger.ods"])
def test_a_workbook_is_read_as_it_is_shown(name):
    document = read_office(sample(name), "a")
    assert shown(document) == LEDGER
    assert [section.name for section in document.sections] == ["sheet Totals", "sheet Notes"]
    assert document.notices == [
        "a: in sheet Totals, not read: 1 hidden row, 1 hidden column",
        "a: sheet Rates is hidden, and was not read",
    ]


@pytest.mark.parametrize(("name", "title"), [("deck.pptx", "Chart:"), ("deck.odp", "Chart: Sales")])
def test_a_presentation_is_read_in_the_order_of_its_shapes_places(name, title):
    document = read_office(sample(name), "a")
    assert shown(document) == DECK.replace("Chart:", title)
    assert [section.name for section in document.sections] == ["slide 1", "slide 2", "slide 3"]
    assert document.notices == ["a: slide 2 is hidden, and was not read"]


def test_a_subprocess_gives_the_same_document():
    def loaded(policy):
        document = load(Media(data), policy)
        blocks = [(page.section, block) for part in document.parts for page in part.pages for block in page.blocks]
        return [(name, b if isinstance(b, str) else b.content.data) for name, b in blocks], document.notices

    data = ledger()
    blocks, notices = loaded(MediaPolicy(isolated=True))
    assert (blocks, notices) == loaded(MediaPolicy())
    assert ("sheet Totals", png()) in blocks and len(notices) == 2


@pytest.mark.parametrize(
    ("name", "usual", "other"),
    [
        ("invoice.docx", "openxmlformats-officedocument.wordprocessingml.document", "ms-word.document.macroEnabled"),
        ("ledger.xlsx", "openxmlformats-officedocument.spreadsheetml.sheet", "ms-excel.sheet.macroEnabled"),
        ("deck.pptx", "presentationml.presentation", "presentationml.slideshow"),
        (
            "deck.pptx",
            "openxmlformats-officedocument.presentationml.presentation",
            "ms-powerpoint.slideshow.macroEnabled",
        ),
    ],
)
def test_shows_and_files_with_macros_are_read_alike(name, usual, other):
    data = sample(name)
    assert text(edited(data, "[Content_Types].xml", f"{usual}.main", f"{other}.main")) == text(data)


@pytest.mark.parametrize("name", BUILT)
def test_strict_open_xml_is_read_alike(name):
    parts = parts_of(data := sample(name))
    for kind in ("wordprocessingml", "spreadsheetml", "presentationml", "drawingml", "officeDocument"):
        usual, strict = f"schemas.openxmlformats.org/{kind}/2006/", f"purl.oclc.org/ooxml/{kind}/"
        parts = {part: content.replace(usual.encode(), strict.encode()) for part, content in parts.items()}
    assert text(zipped(parts)) == text(data)


def test_a_part_may_be_named_in_other_case():
    parts = parts_of(ledger())
    assert text(zipped({name.lower().replace("/", "\\"): content for name, content in parts.items()})) == LEDGER


def test_a_file_may_have_been_zipped_again_on_macos():
    assert text(zipped({**parts_of(ledger()), "__MACOSX/_rels/._.rels": b"\0\5\x16\7"})) == LEDGER


def test_a_header_may_be_called_odd():
    assert text(edited(invoice(), "word/document.xml", 'w:type="default"', 'w:type="odd"')) == INVOICE


def test_letters_in_a_symbol_font_are_read_as_they_are_drawn():
    symbols = [("þ", "Wingdings"), ("\uf0a8", "Wingdings"), ("R", "Wingdings 2"), ("£", "Symbol"), ("R", "Arial")]
    expected = ["[x]", "[ ]", "[x]", "≤", "R"]

    def fill(book, sheet):
        for row, (letter, font) in enumerate(symbols):
            sheet.write(row, 0, letter, book.add_format({"font_name": font}))

    lines = "".join(f"<w:p>{run(letter, f'<w:rFonts w:ascii={font!r}/>')}</w:p>" for letter, font in symbols)
    assert text(word(lines)).splitlines() == text(workbook(fill)).splitlines() == expected
    with_symbol = '<a:rPr><a:sym typeface="Symbol"/></a:rPr><a:t>a \uf0de b'
    assert text(edited(deck(), "ppt/slides/slide1.xml", "<a:t>Offer", with_symbol)).startswith("a ⇒ b\n")


def test_a_missing_or_unreadable_picture_is_a_notice():
    parts = parts_of(invoice())
    parts["word/media/image1.png"] = b"\x01\0\0\0" * 30
    assert "1 picture in a format such as EMF" in read_office(zipped(parts), "a").notices[0]
    del parts["word/media/image1.png"]
    assert "1 linked picture" in read_office(zipped(parts), "a").notices[0]


def test_an_encrypted_file_opens_with_its_password_only():
    OOXMLFile(io.BytesIO(ledger())).encrypt("paper", locked := io.BytesIO())
    assert shown(read_office(locked.getvalue(), "a", password="paper")) == LEDGER
    with pytest.raises(MediaError, match="give its password"):
        read_office(locked.getvalue(), "a")
    with pytest.raises(MediaError, match="the password is wrong"):
        read_office(locked.getvalue(), "a", password="card")


def test_encryption_that_cannot_be_undone_is_named():
    OOXMLFile(io.BytesIO(ledger())).encrypt("paper", locked := io.BytesIO())
    with pytest.raises(MediaError, match="encrypted in a way that is not supported"):
        read_office(locked.getvalue().replace(b'keyBits="256"', b'keyBits="040"'), "a", password="paper")


def test_an_encrypted_opendocument_file_is_refused():
    data = edited(opendocument("text", ""), "META-INF/manifest.xml", "<manifest/>", "<a><encryption-data/></a>")
    with pytest.raises(MediaError, match="save it without one"):
        text(data)


def test_an_unsupported_format_is_refused_with_the_cure():
    with pytest.raises(MediaError, match=r"Word 97.* save it as docx"):
        text(sample("invoice.doc"))


@pytest.mark.parametrize("name", [name for name in NAMES if name != "ledger.xls"])
def test_a_truncated_file_is_called_damaged(name):
    with pytest.raises(MediaError, match="file is damaged"):
        text(sample(name)[:-200])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_no_entity_is_resolved(tmp_path, encoding):
    (secret := tmp_path / "secret").write_text("outside")
    parts = parts_of(word(paragraph("a")))
    body = parts["word/document.xml"].decode().partition("?>")[2].replace(">a<", ">&in;&out;<")
    entities = f'<!DOCTYPE d [<!ENTITY in "inside"><!ENTITY out SYSTEM "{secret.as_uri()}">]>'
    with pytest.raises(MediaError, match="declares XML entities"):
        text(zipped({**parts, "word/document.xml": (entities + body).encode(encoding)}))


def test_the_unpacked_size_is_limited():
    data = zipped({**parts_of(ledger()), "zeros": bytes(2_000_000)})
    with pytest.raises(MediaError, match="1,000,000 bytes when unpacked"):
        read_office(data, "a", MediaPolicy(max_bytes=1_000_000))


@pytest.mark.parametrize(
    ("limit", "unit"), [("PARTS", "parts"), ("XML_BYTES", "bytes of XML"), ("XML_TAGS", "XML tags")]
)
def test_parts_and_xml_are_limited(monkeypatch, limit, unit):
    monkeypatch.setattr(package, f"MAX_{limit}", 5)
    with pytest.raises(MediaError, match=f"limit of 5 {unit}"):
        text(ledger())
