from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.multimodal.samples import distance, locked_pdf, pdf, photo, saved, seen
from treadle_multimodal import MediaPolicy, load
from treadle_types.errors import MediaError, RequestError
from treadle_types.media import Document, Media

FIVE = pdf(*(f"This is page {number}" for number in range(1, 6)))


def test_pages_have_their_text_and_their_pixels():
    first, blank = load(Media(pdf("Café total\n12.50 €", "")))
    assert (first.text, first.is_blank, blank.text, blank.is_blank) == ("Café total\n12.50 €", False, "", True)
    assert (first.width, first.height) == first.decode().size == (1167, 1653)
    assert np.asarray(first.decode()).min() == 0 and np.asarray(blank.decode()).min() == 255
    assert first.decode(at_least=(100, 100)).size == (100, 142)


@pytest.mark.parametrize(
    ("pages", "numbers"),
    [(None, "12345"), (2, "2"), (range(2, 5), "234"), ([4, 1], "41"), ("1-2, 4-", "1245"), ("4-99,4", "45")],
)
def test_page_ranges(pages, numbers):
    assert "".join(page.text[-1] for page in load(Document(FIVE, pages=pages))) == numbers
    tiff = saved(photo(1), "TIFF", save_all=True, append_images=[photo(width) for width in range(2, 6)])
    assert "".join(str(page.width) for page in load(Document(tiff, pages=pages))) == numbers


@pytest.mark.parametrize("pages", [0, -1, "", "3-1", "a", [], [1.5], True, range(0, 2), "1,,2"])
def test_pages_that_make_no_sense(pages):
    with pytest.raises(RequestError, match="pages count from 1"):
        Document(FIVE, pages=pages)


def test_pages_that_are_not_there_or_too_many():
    with pytest.raises(MediaError, match="has 5 pages, so there is no page 6"):
        load(Document(FIVE, pages=[1, 6]))
    with pytest.raises(MediaError, match="limit of 3 pages"):
        load(Media(FIVE), MediaPolicy(max_pages=3))
    assert len(load(Document(FIVE, pages="3-"), MediaPolicy(max_pages=3))) == 3


@pytest.mark.parametrize("resolution", [72, 150, 300])
def test_a_scan_keeps_its_own_pixels(resolution):
    scan = photo(301, 203).quantize(200)  # which Pillow stores without loss
    assert distance(seen(saved(scan, "PDF", resolution=resolution)), scan) == 0


def test_a_rotated_page_is_upright():
    (page,) = load(Media(pdf(b"0 0 50 50 re f").replace(b"/Type/Page/Parent 2 0 R", b"/Type/Page/Rotate 90   ")))
    assert page.width > page.height and page.decode().getpixel((5, 5)) == (0, 0, 0)


def test_what_was_typed_into_a_form_is_text_and_is_drawn():
    field = "<</Type/Annot/Subtype/Widget/FT/Tx/T(name)/V(Ada Byron)/F 4/Rect[40 300 300 330]/DA(/F 12 Tf 0 g)>>"
    form = "/AcroForm<</Fields[4 0 R]/NeedAppearances true/DR<</Font<</F 3 0 R>>>>>>"
    (page,) = load(Media(pdf("Name:", extra=[field], catalog=form)))
    assert page.text.split() == ["Name:", "Ada", "Byron"]
    assert np.asarray(page.decode())[730:830].min() < 100


@pytest.mark.parametrize(
    ("remark", "text"),
    [
        ("FreeText/Contents(Jane\\rRoe)", "Name: | Jane\nRoe"),
        ("Text/Contents(Do not pay)", "Name:\nComment: Do not pay"),
        ("FreeText/F 2/Contents(Hidden)", "Name:"),
        ("Link/Contents(Go)", "Name:"),
    ],
)
def test_what_a_reader_wrote_on_a_page_is_text(remark, text):
    extra = [f"<</Type/Annot/Rect[100 520 300 550]/Subtype/{remark}>>"]
    (page,) = load(Media(pdf("Name:", extra=extra, catalog="/Lang(en)")))
    assert page.text == text


def test_a_forms_answers_stand_beside_their_labels():
    tick = "/FT/Btn/AP<</N<</Yes 3 0 R>>>>"
    fields = [
        "/FT/Tx/V(Lima)/Rect[40 425 200 445]",
        "/FT/Ch/Ff 131072/Opt[[(cl)(Chile)][(pe)(Peru)]]/V(pe)/Rect[150 476 300 494]",
        f"{tick}/V/Off/AS/Off/Rect[20 498 34 512]",
        f"{tick}/V/Yes/AS/Yes/Rect[20 518 34 532]",
        "/FT/Tx/V(Zo\\353)/Rect[90 536 300 554]",
    ]
    extra = [f"<</Type/Annot/Subtype/Widget/T(f{number}){field}>>" for number, field in enumerate(fields)]
    listed = "[" + " ".join(f"{4 + number} 0 R" for number in range(len(fields))) + "]"
    data = pdf("Name:\nPaid\nUrgent\nCountry:\nCity\n\n\nThanks", extra=extra, catalog=f"/AcroForm<</Fields{listed}>>")
    (page,) = load(Media(data))
    assert page.text == "Name: Zoë\n[x] Paid\n[ ] Urgent\nCountry: | Peru\nCity\nLima\n\nThanks"


def test_a_page_that_says_more_than_its_text_layer_is_known():
    scan = "BI/W 1/H 1/BPC 8/CS/G ID x EI"
    group = f"<</Subtype/Form/BBox[0 0 1 1]/Length {len(scan)}>>stream\n{scan}\nendstream"
    stamp = b"BT/F 9 Tf 9 9 Td(Page 1)Tj ET "
    outlines, table = b"9 9 m" + b" 9 9 20 20 30 9 c" * 900 + b" f", b"9 9 50 50 re S " * 200
    data = pdf(
        *(stamp + rest for rest in (b"420 0 0 595 0 0 cm/X Do", b"42 0 0 59 0 0 cm/X Do", outlines, table)),
        extra=[group],
    )
    pages = load(Media(data.replace(b"/Resources<<", b"/Resources<</XObject<</X 4 0 R>>")))
    assert [page.is_illustrated for page in pages] == [True, False, True, False]


def test_an_encrypted_pdf():
    with pytest.raises(MediaError, match="is an encrypted PDF"):
        load(Media(locked_pdf()))


def test_bytes_around_a_pdf_do_not_matter():
    for data in (b"\xef\xbb\xbf" + FIVE, b"\r\n" + FIVE + bytes(5000), b"\0\1 wrapper\n" + FIVE):
        assert len(load(Media(data))) == 5


def test_threads_share_the_library():
    def read(number):
        (page,) = load(Media(pdf(f"Invoice {number}")))
        return page.text, page.decode(at_least=(64, 64)).width

    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(read, range(40))) == [(f"Invoice {number}", 64) for number in range(40)]
