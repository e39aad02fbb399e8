"""A PDF's text layer gives what a person sees, once, and nothing else."""

import pytest

from tests.multimodal.samples import mapped_font, pdf, stream, with_resources
from treadle_multimodal import MediaPolicy, load, read_pages
from treadle_types.errors import MediaError
from treadle_types.media import Media


def at(x, y, text, state="", size=10):
    return f"q BT/F {size} Tf {state} {x} {y} Td({text})Tj ET Q "


def page_of(content, resources="", **parts):
    (page,) = load(Media(with_resources(pdf(content.encode(), **parts), resources)))
    return page


def words_of(page):
    return read_pages("a.pdf", [page], None).pages[0].words


SHOWN = at(40, 500, "Total 12.00")
GREY_PICTURE = "q 200 0 0 40 30 390 cm BI/W 1/H 1/BPC 8/CS/G ID x EI Q "
HIDDEN = {
    "off the page": at(500, 400, "Secret"),
    "clipped": f"q 0 0 9 9 re W n {at(40, 400, 'Secret')} Q",
    "white": at(40, 400, "Secret", "1 g"),
    "the colour of its box": "q 0 0 1 rg 30 390 200 40 re f Q " + at(40, 400, "Secret", "0 0 1 rg"),
    "no size": at(40, 400, "Secret", size=0),
    "too small": at(40, 400, "Secret", size=0.3),
    "invisible": at(40, 400, "Secret", "3 Tr"),
    "invisible on a plain picture": GREY_PICTURE + at(40, 400, "Secret", "3 Tr"),
    "transparent": at(40, 400, "Secret", "/Clear gs"),
    "under a box": at(40, 400, "Secret") + "30 390 200 40 re f",
    "under a picture": at(40, 400, "Secret") + GREY_PICTURE,
    "in a hidden layer": f"/OC/Off BDC {at(40, 400, 'Secret')} EMC",
    "white under the shown text": at(41, 500, "Other 99.99", "1 g"),
    "in a hidden layer over the shown text": f"/OC/Off BDC {at(40, 500, 'Summe 99,00')} EMC",
}


@pytest.mark.parametrize("how", HIDDEN)
def test_what_is_not_shown_is_not_read(how):
    resources = "/ExtGState<</Clear<</ca 0>>>>/Properties<</Off 4 0 R>>"
    layers = "/OCProperties<</OCGs[4 0 R]/D<</OFF[4 0 R]>>>>"
    page = page_of(f"{HIDDEN[how]} 0 g {SHOWN}", resources, extra=["<</Type/OCG/Name(Off)>>"], catalog=layers)
    assert (page.text, page.needs_reader) == ("Total 12.00", False)


def test_a_value_that_was_covered_and_written_again():
    assert (
        page_of(at(40, 500, "Total 99.00") + "q 1 g 64 495 60 16 re f Q " + at(65, 500, "12.00")).text == "Total 12.00"
    )


def test_text_outside_the_crop_box():
    data = pdf((SHOWN + at(40, 100, "Secret")).encode()).replace(b"/MediaBox", b"/CropBox[20 300 420 595]/MediaBox")
    (page,) = load(Media(data))
    assert page.text == "Total 12.00"
    assert words_of(page)[0].box == pytest.approx([20 / 400, 87 / 295, 42.2 / 400, 97 / 295], abs=0.002)


@pytest.mark.parametrize(
    "content",
    [
        "0 0 420 595 re f " + at(40, 500, "Total 12.00", "1 g"),
        at(40, 500, "Total 12.00", "0.9 g"),
        at(40, 500, "Total 12.00", "1 Tr"),
        SHOWN + "q/Half gs 1 1 0 rg 30 490 200 30 re f Q",
        at(40, 500, "Total 12.00", "1 g") + SHOWN,
    ],
    ids=["white on black", "pale", "outlined", "highlighted", "on its own white copy"],
)
def test_what_is_shown_in_an_odd_way_is_read(content):
    assert page_of(content, "/ExtGState<</Half<</ca 0.5>>>>").text == "Total 12.00"


@pytest.mark.parametrize("shift", [0, 0.3, 1, 1.5])
@pytest.mark.parametrize("by_letter", [False, True])
def test_text_printed_twice_is_read_once(shift, by_letter):
    places = zip([40, 46.67, 48.89, 51.11, 56.11, 61.67, 67.23], "Bill110", strict=True)
    pieces = list(places) if by_letter else [(40, "Bill 110")]
    content = "".join(at(x + step, 500 - step, text) for step in (shift, 0) for x, text in pieces)
    assert page_of(content).text == "Bill 110"


@pytest.mark.parametrize(
    ("shown", "text"),
    [
        ("4 Tc(TAX INVOICE 2024)Tj", "TAX INVOICE 2024"),
        ("[(T)-300(A)-300(X)-900(B)-300(I)-300(L)-300(L)]TJ", "TAX BILL"),
        ("(I N V O I C E)Tj", "INVOICE"),
        ("(A B C D E)Tj", "A B C D E"),
        ("[(1)-250(in)-250(5)]TJ", "1 in 5"),
        ("[(W)80(ater)-250(tax)]TJ", "Water tax"),
        ("[(1)-600(2)-600(3)-600(4)]TJ", "1 | 2 | 3 | 4"),
        ("[(Caf)-110(\\264)443(e M)-110(\\250)443(uller)]TJ", "Café Müller"),
        ("(Total......................12.00)Tj", "Total | 12.00"),
        ("(March 1)Tj/F 6 Tf 4 Ts(st)Tj 0 Ts/F 10 Tf( at 5)Tj/F 6 Tf 4 Ts(a)Tj", "March 1st at 5 a"),
        ("(well-)Tj 0 -12 Td(known)Tj", "well-\nknown"),
        ("/Span<</ActualText(fine)>>BDC(xxxx)Tj EMC( day)Tj", "fine day"),
    ],
)
def test_words_are_as_a_person_reads_them(shown, text):
    assert page_of(f"BT/F 10 Tf 40 500 Td {shown} ET").text == text


def test_letters_drawn_out_of_order():
    assert page_of(at(56.67, 500, "ice") + at(40, 400, "Next") + at(40, 500, "Invo")).text.split() == [
        "Invoice",
        "Next",
    ]


@pytest.mark.parametrize(
    ("glyphs", "text"),
    [
        (["o", "\ufb03", "c", "e", " ", "fl", "a", "t", " ", "o", "ff"], "office flat off"),
        (list("םולש 12.50 םוכס"), "סכום 12.50 שלום"),
        (list("(םוכס) םולש"), "שלום (סכום)"),
        (["\ufee1", "\ufefc", "\ufeb3"], "سلام"),
        (["م", "لا", "س"], "سلام"),
        (list("合计金额：100元"), "合计金额：100元"),
        (list("𝐀𝐁"), "𝐀𝐁"),
    ],
)
def test_ligatures_and_other_scripts(glyphs, text):
    """The glyphs are given as they stand, from left to right."""
    font, codes = mapped_font(glyphs)
    assert page_of(f"BT/M 10 Tf 40 500 Td<{codes}>Tj ET", "/Font<</M 4 0 R>>", extra=font).text == text


@pytest.mark.parametrize("encoding", ["H", "V"])
def test_japanese_in_a_font_that_this_machine_may_lack(encoding):
    system = "/CIDSystemInfo<</Registry(Adobe)/Ordering(Japan1)/Supplement 2>>/FontDescriptor<</Flags 6>>"
    inner = f"<</Type/Font/Subtype/CIDFontType0/BaseFont/HeiseiMin-W3{system}>>"
    font = (
        f"<</Type/Font/Subtype/Type0/BaseFont/HeiseiMin-W3/Encoding/UniJIS-UCS2-{encoding}/DescendantFonts[{inner}]>>"
    )
    first, second = (text.encode("utf-16-be").hex() for text in ("A社の請求書", "B社の合計"))
    move = "0 -14" if encoding == "H" else "-14 0"
    page = page_of(f"BT/J 10 Tf 200 500 Td<{first}>Tj {move} Td<{second}>Tj ET", "/Font<</J 4 0 R>>", extra=[font])
    assert page.text == "A社の請求書\nB社の合計" and page.width < page.height


@pytest.mark.parametrize("rotate", [0, 90, 180, 270])
@pytest.mark.parametrize("turn", ["1 0 0 1 0 0", "0 1 -1 0 420 0", "-1 0 0 -1 420 595", "0 -1 1 0 0 595"])
def test_a_turned_page_is_read_upright_and_its_boxes_are_on_its_ink(rotate, turn):
    content = f"{turn} cm {at(40, 380, 'Bolts') + at(200, 380, '15') + at(40, 366, 'Nuts') + at(200, 366, '7')}"
    (page,) = load(Media(pdf(content.encode()).replace(b"/MediaBox", b"/Rotate %d/MediaBox" % rotate)))
    assert page.text == "Bolts | 15\nNuts | 7"
    pixels = page.decode()
    for word in words_of(page):
        box = [round(edge * length) for edge, length in zip(word.box, pixels.size * 2, strict=True)]
        assert pixels.crop(box).convert("L").getextrema()[0] < 50
        pixels.paste("white", box)
    assert pixels.convert("L").getextrema()[0] > 200
    assert words_of(page)[0].box[0] * page.width == pytest.approx(40 * 200 / 72, abs=1)


def test_a_text_layer_that_slopes():
    page = page_of(".998 .05 -.05 .998 0 0 cm " + at(60, 400, "Total") + at(350, 400, "12.00") + at(60, 386, "Paid"))
    assert page.text == read_pages("a.pdf", [page], None).text == "Total | 12.00\nPaid"


def test_margin_notes_and_watermarks_come_after_the_page():
    margin, watermark = at(0, 0, "Form 7", "0 1 -1 0 20 480 Tm"), at(0, 0, "NOT PAID", ".7 .7 -.7 .7 50 450 Tm", 30)
    page = page_of(watermark + margin + at(40, 500, "Total for the paper and the ink 12.00"))
    assert page.text == "Total for the paper and the ink 12.00\n\nForm 7\nNOT PAID"


def test_text_in_a_scaled_group():
    group = stream(at(80, 1000, "Total 12.00", size=20), "/Subtype/Form/BBox[0 0 840 1190]/Matrix[.5 0 0 .5 0 0]")
    page = page_of("/X Do", "/XObject<</X 4 0 R>>", extra=[group])
    assert [(w.text, pytest.approx(w.box, abs=1e-3)) for w in words_of(page)] == [
        (w.text, w.box) for w in words_of(page_of(SHOWN))
    ]


def xfa(data, prolog=""):
    datasets = f'<x:datasets xmlns:x="http://www.xfa.org/schema/xfa-data/1.0/"><x:data>{data}</x:data></x:datasets>'
    form = "/NeedsRendering true/AcroForm<</Fields[]/XFA[(template)4 0 R(datasets)5 0 R]>>"
    return pdf("Please wait", extra=[stream("<template/>"), stream(prolog + datasets)], catalog=form)


def test_an_xfa_form_gives_its_data():
    note = '<note><p xmlns="http://www.w3.org/1999/xhtml">Pay <b>now</b></p></note>'
    (page,) = load(Media(xfa(f'<order no="7"><buyer><name>A &amp; B</name><vat/></buyer>{note}</order>')))
    assert page.text == "order.no: 7\nbuyer.name: A & B\norder.note: Pay now"


def test_an_xfa_form_of_fixed_layout_keeps_its_page(caplog):
    (page,) = load(Media(xfa("<total>5</total>").replace(b"/NeedsRendering true", b"")))
    assert page.text == "Please wait\ntotal: 5" and not caplog.records


@pytest.mark.parametrize(
    ("data", "error"),
    [
        (xfa("<a>&e;</a>", '<!DOCTYPE d [<!ENTITY e "text">]>'), "XFA form whose XML has a document type"),
        (xfa("<a>"), "XFA form whose data is damaged"),
        (xfa("<a/>"), "XFA form with no data"),
        (xfa("<a>" * 99 + "</a>" * 99), "limit of 64"),
    ],
    ids=["entity", "damaged", "empty", "deep"],
)
def test_an_xfa_form_that_cannot_be_read_is_refused(data, error):
    with pytest.raises(MediaError, match=error):
        load(Media(data))


def test_an_isolated_decoder_gives_the_same_page():
    data = pdf((SHOWN + "q 200 0 0 40 30 390 cm BI/W 2/H 1/BPC 8/CS/G ID !z EI Q").encode())
    (here,), (there,) = load(Media(data)), load(Media(data), MediaPolicy(isolated=True))
    assert (there.text, there.words(), there.regions) == (here.text, here.words(), here.regions)
    assert there.decode_region(there.regions[0]) == here.decode_region(here.regions[0])
