"""Each value's place in its file."""

import pytest

from tests.multimodal.samples import pdf, recording, tone
from tests.sdk.extraction.scripts import extracted, record_of
from treadle import Audio, read
from treadle.concurrency.flow import finish
from treadle.cores.reading import MediaText
from treadle.cores.speech import Segment
from treadle.cores.speech.transcript import Word
from treadle.extraction.extractor import Extractor
from treadle.extraction.models import GivenModel
from treadle.testing import Scripted

TEXT, NUMBER = {"type": "string"}, {"type": "number"}


def lines_pdf(lines):
    shown = "".join(f"BT /F 10 Tf 10 {180 - 16 * row} Td ({line}) Tj ET " for row, line in enumerate(lines))
    return pdf(shown.encode())


def test_a_source_has_its_file_page_and_box(tmp_path):
    path = tmp_path / "bill.pdf"
    path.write_bytes(pdf("Acme Supplies", "Total 12.50"))
    reply = extracted(path, record_of(shop=TEXT, total=NUMBER), {"shop": "Acme Supplies", "total": "12.50"})
    (shop,), (total,) = reply.sources.values()
    assert (shop.file, shop.page, total.text, total.page) == (str(path), 1, "12.50", 2)
    first, second = read(path).pages
    assert total.box == pytest.approx(second.words[1].box, abs=1e-4)
    assert shop.box[::2] == pytest.approx([first.words[0].box[0], first.words[1].box[2]], abs=1e-4)


@pytest.mark.parametrize("order", [("name", "count", "price", "amount"), ("price", "amount", "count", "name")])
def test_line_items_have_their_sources_on_their_own_rows(tmp_path, order):
    rows = [("1", "Tea", "5.00", "5.00"), ("1", "Tea", "5.00", "5.00"), ("5", "Cake", "1.00", "5.00")]
    path = tmp_path / "bill.pdf"
    path.write_bytes(lines_pdf(["Tea House", *map(" ".join, rows), "Total 15.00"]))
    items = [dict(zip(("count", "name", "price", "amount"), row, strict=True)) for row in rows]
    schema = {"type": "array", "items": record_of(**{key: TEXT if key == "name" else NUMBER for key in order})}
    reply = extracted(path, schema, [{key: item[key] for key in order} for item in items])
    words = read(path).pages[0].words[2:14]
    boxes = [reply.sources[f"/{row}/{key}"][0].box for row, item in enumerate(items) for key in item]
    assert boxes == [pytest.approx(word.box, abs=1e-4) for word in words]


@pytest.mark.parametrize(("has_words", "seconds"), [(False, (4.0, 7.0)), (True, (6.0, 7.0))])
def test_a_source_in_a_recording_has_its_seconds(has_words, seconds):
    words = [Word(" It", 4.0, 5.0), Word(" costs", 5.0, 6.0), Word(" 45", 6.0, 7.0)] if has_words else []
    segments = [Segment("Hello, this is Dana.", 0.0, 2.5), Segment("It costs 45", 4.0, 7.0, words=words)]

    class Transcribed(GivenModel):
        def read(self, item):
            yield from ()
            return MediaText("call.wav", "audio", segments=segments)

    extractor = Extractor(schema=record_of(caller=TEXT, price=NUMBER))
    model = Transcribed(Scripted([{"caller": "Dana", "price": "45"}]))
    reply = finish(extractor.extract(model, extractor.request(Audio(recording(tone(0.1))))))
    (caller,), (price,) = reply.sources.values()
    assert (caller.file, caller.start, caller.end, caller.box) == ("call.wav", 0.0, 2.5, None)
    assert (price.start, price.end) == seconds
