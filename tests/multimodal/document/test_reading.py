"""What goes through the reader, and how its words join the text layer."""

from concurrent.futures import CancelledError
from pathlib import Path

import numpy as np
import PIL.Image
import PIL.ImageDraw
import pytest

from tests.multimodal.samples import mapped_font, pdf, photo, saved, seen, stream, with_resources
from treadle_multimodal import MediaPolicy, load, read_pages
from treadle_multimodal.document.contents import PageWord, Recognition
from treadle_multimodal.document.ppocr import PPOCRReader
from treadle_types.errors import MediaError, RequestError
from treadle_types.media import Document

AWKWARD = Path(__file__).parents[1] / "awkward"
TOTAL = "BT/F 10 Tf 40 300 Td(Total 12.00)Tj ET "


class Scripted:
    """A reader that finds the same words in every picture."""

    def __init__(self, *words, **recognition):
        self.found, self.pictures = Recognition([PageWord(*word) for word in words], **recognition), []

    def recognize(self, picture):
        self.pictures.append(picture)
        return self.found


@pytest.fixture(scope="module")
def ocr(reader_folder):
    return PPOCRReader(reader_folder / "det", reader_folder / "rec")


def read(source, reader=None, **options):
    return read_pages("a.pdf", load(Document(source, **options)), reader and (lambda: reader))


def picture(left, bottom, width, height):
    return f"q {width} 0 0 {height} {left} {bottom} cm BI/W 2/H 1/BPC 8/CS/G ID !z EI Q "


def lettering(text, size=(600, 100)):
    image = PIL.Image.new("L", size, "white")
    PIL.ImageDraw.Draw(image).text((20, 20), text, font_size=40)
    return image


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("cells.pdf", "Bolts | 15\n200 | 7"),
        ("superscripts.pdf", "Revenue 4,250 1 from 10 6 units"),
        ("table-by-columns.pdf", "\nBolts | 10 | 20.00\n"),
        ("table-empty-cells.pdf", "Item | Qty | Debit | Credit\nBolts | 10 | 20.00\nDelivery | | | 5.00\n"),
        ("xfa-form.pdf", "order.total: 480.25"),
    ],
)
def test_awkward_files_that_need_no_reader(name, text):
    contents = read_pages(name, load(Document(AWKWARD / name)), lambda: pytest.fail("the reader was loaded"))
    assert text in contents.text and not contents.notices


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("letterhead.pdf", "Northwind Paper Ltd, VAT GB123\n\nBill to: Strategic Corp\nInvoice L-9\nTotal GBP 96.00"),
        ("cover-and-scan.pdf", "Page 2:\nInvoice S-7 Total 999.00"),
        ("white-on-clear.png", "MILL 42"),
    ],
)
def test_awkward_files_that_need_the_reader(name, text, ocr):
    contents = read(AWKWARD / name, ocr)
    assert contents.text.endswith(text) and not contents.notices
    (notice,) = read(AWKWARD / name).notices
    assert "cannot be read without a reader" in notice


def test_a_font_with_neither_letters_nor_shapes_is_refused():
    with pytest.raises(MediaError, match="does not name its letters, and its text could not be read"):
        read(AWKWARD / "unmapped-font.pdf", Scripted(("=bj", [0.12, 0.107, 0.14, 0.117])))
    contents = read(AWKWARD / "unmapped-font.pdf")
    assert contents.text == "" and "does not name its letters" in contents.notices[0]


@pytest.mark.parametrize("first", [0xE000, 0x21], ids=["private use", "numbered as they come"])
def test_a_text_layer_of_noise_is_read_from_its_pixels(first, ocr):
    said = "Invoice for garden tools"
    wrong = {letter: chr(first + number) for number, letter in enumerate(dict.fromkeys(said))}
    font, codes = mapped_font([wrong[letter] for letter in said], drawn=said)
    data = with_resources(pdf(f"BT/M 14 Tf 40 500 Td<{codes}>Tj ET".encode(), extra=font), "/Font<</M 4 0 R>>")
    assert load(Document(data))[0].text == read(data).text == ""
    (page,) = read(data, ocr).pages
    assert (page.text, page.is_recognized) == (said, True)


def test_one_word_of_noise_is_read_in_its_place(ocr):
    font, codes = mapped_font(list("\ue001\ue002\ue003\ue004"), drawn="4250")
    content = f"BT/F 14 Tf 40 500 Td(Please pay )Tj/M 14 Tf<{codes}>Tj/F 14 Tf( euros today)Tj ET"
    data = with_resources(pdf(content.encode(), extra=font), "/Font<</M 4 0 R>>")
    assert read(data, ocr).text.replace(" |", "") == "Please pay 4250 euros today"


def test_letters_drawn_as_outlines_go_to_the_reader():
    letters = "".join(f"{x} 500 m {f'{x} 510 {x + 6} 510 {x + 6} 500 c ' * 4} f " for x in range(40, 140, 8))
    frames = "30 280 m 30 330 200 330 200 280 c 200 270 30 270 30 280 c S " + "".join(
        f"{x} 99 1 30 re f " for x in range(9, 200, 2)
    )
    reader = Scripted(("Northwind", [0.05, 0.3, 0.95, 0.7]))
    assert read(pdf((letters + frames + TOTAL).encode()), reader).text == "Northwind\n\nTotal 12.00"
    assert len(reader.pictures) == 1 and reader.pictures[0].height < 100


def test_a_pictures_words_get_their_place_on_the_page():
    contents = read(pdf((picture(210, 295, 105, 20) + TOTAL).encode()), Scripted(("Paid", [0.2, 0.25, 0.6, 0.75], 0.8)))
    (page,) = contents.pages
    assert (page.text, page.is_recognized, page.words[2].score) == ("Total 12.00 | Paid", False, 0.8)
    assert page.words[2].box == pytest.approx([0.55, 285 / 595, 0.65, 295 / 595], abs=1e-3)


def test_text_over_a_picture_is_not_read_twice():
    reader = Scripted(("Totai", [0.05, 0.2, 0.15, 0.45]), ("Paid", [0.6, 0.2, 0.8, 0.45]))
    assert read(pdf((picture(30, 280, 200, 40) + TOTAL).encode()), reader).text == "Total 12.00 | Paid"
    assert np.asarray(reader.pictures[0]).min() > 20  # the black text is left out


def test_icons_are_skipped_and_a_repeated_picture_is_read_once():
    pages = [picture(9, 9, 20, 20) + picture(30, 500, 200, 40) + TOTAL.replace("12", str(n)) for n in range(3)]
    reader = Scripted(("Northwind", [0.1, 0.3, 0.5, 0.6]))
    contents = read(pdf(*map(str.encode, pages)), reader)
    assert [page.text.split()[0] for page in contents.pages] == ["Northwind"] * 3 and len(reader.pictures) == 1


def test_a_scan_in_strips_is_read_as_one():
    reader = Scripted(("Northwind", [0.1, 0.3, 0.5, 0.6]))
    read(pdf((TOTAL + "".join(picture(30, y, 200, 3) for y in range(500, 560, 3))).encode()), reader)
    assert [image.size for image in reader.pictures] == [(556, 167)]


def test_a_scan_with_an_ocr_layer_is_read_afresh(ocr):
    scan = stream(
        lettering("Total 12.00").tobytes().hex() + ">",
        "/Subtype/Image/Width 600/Height 100/BitsPerComponent 8/ColorSpace/DeviceGray/Filter/ASCIIHexDecode",
    )
    content = b"q 300 0 0 50 40 500 cm/X Do Q BT/F 20 Tf 3 Tr 50 520 Td(T0tal l2.OO)Tj ET"
    data = with_resources(pdf(content, extra=[scan]), "/XObject<</X 4 0 R>>")
    assert read(data, ocr).text == "Total 12.00"
    unchecked = read(data)
    assert unchecked.text == "T0tal l2.OO" and "used unchecked" in unchecked.notices[0]


def test_what_was_typed_on_a_scan_is_read_once():
    field = "<</Type/Annot/Subtype/Widget/FT/Tx/T(sum)/V(12.00)/Q 2/Rect[100 290 300 305]>>"
    data = pdf(picture(0, 0, 420, 595).encode(), extra=[field], catalog="/AcroForm<</Fields[4 0 R]>>")
    reader = Scripted(("Total", [0.1, 0.49, 0.2, 0.51]), ("12.00", [0.62, 0.49, 0.66, 0.51]))
    assert read(data, reader).text == "Total | 12.00"


def test_a_sideways_scan_has_boxes_on_the_upright_page():
    reader = Scripted(("Total", [0.1, 0.1, 0.2, 0.15]), ("12.00", [0.7, 0.1, 0.8, 0.15]), quarter_turns=1)
    (page,) = read(saved(photo(), "PDF"), reader).pages
    assert (page.text, page.is_recognized) == ("Total | 12.00", True)
    assert page.words[0].box == pytest.approx([0.1, 0.1, 0.2, 0.15])


def test_blank_pages_are_empty_and_a_picture_with_no_words_gets_a_notice():
    for blank in (pdf(""), saved(PIL.Image.new("L", (99, 99), "white"))):
        contents = read_pages("a", load(Document(blank)), lambda: pytest.fail("the reader was loaded"))
        assert (contents.text, len(contents.pages), contents.notices) == ("", 1, [])
    assert read(saved(photo()), Scripted(notices=["Blurred"])).notices == [
        "no words were found on page 1 of a.pdf",
        "Blurred",
    ]


def test_a_text_file_is_one_page():
    assert read(b"Total  12.00\n").text == "Total  12.00\n"


def test_reading_stops_when_it_is_cancelled():
    reader = Scripted()
    pages = load(Document(saved(photo(), "TIFF", save_all=True, append_images=[photo(seed=1)])))
    with pytest.raises(CancelledError):
        read_pages("a", pages, lambda: reader, cancelled=lambda: bool(reader.pictures))
    assert len(reader.pictures) == 1


def test_attachments_get_a_notice_when_only_some_pages_are_read():
    (notice,) = read(AWKWARD / "with-attachment.pdf", pages=1).notices
    assert notice.endswith("has attachments, which were not read: 'factur-x.xml'")


@pytest.mark.parametrize("isolated", [False, True])
def test_a_password_opens_a_locked_pdf_and_is_never_shown(isolated):
    document, policy = Document(AWKWARD / "locked.pdf", password="paper"), MediaPolicy(isolated=isolated)
    (page,) = load(document, policy)
    assert "Invoice E-500" in page.text and page.decode((50, 50)).convert("L").getextrema()[0] < 255
    assert "password" not in repr(document) + repr(page)
    for password, error in ((None, "give its password$"), ("scissors", "the password is wrong$")):
        with pytest.raises(MediaError, match=error):
            load(Document(AWKWARD / "locked.pdf", password=password), policy)


def test_a_password_is_a_string_that_other_files_ignore():
    assert read(pdf("Open"), password="paper").text == "Open"
    with pytest.raises(RequestError, match="password must be a string") as refusal:
        Document("a.pdf", password=4321)
    assert "4321" not in str(refusal.value)


def test_shapes_on_a_clear_background_can_be_seen():
    assert np.ptp(seen(AWKWARD / "white-on-clear.png")) == 255

    def background(*boxes):
        image = PIL.Image.new("RGBA", (99, 99))
        for colour, box in boxes:
            image.paste(colour, box)
        return seen(saved(image))[0, 0, 0]

    assert background(("black", (9, 9, 30, 30))) == 255
    assert background(("black", (9, 9, 30, 30)), ("white", (50, 9, 70, 30))) == 128
    assert background(("white", (1, 1, 98, 98)), ("black", (9, 9, 30, 30))) == 255  # a page with a clear margin
