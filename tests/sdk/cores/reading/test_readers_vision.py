"""A vision model as the reader: its markup, and the guards against its loops and gaps."""

import math
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

import treadle
from tests.multimodal.document.ppocr.test_ppocr import LINES, drawn
from tests.tiny_media import built
from treadle.cores import open_core
from treadle.cores.reading.readers import FALLBACK_MODEL, open_reader
from treadle.cores.reading.vision import reader as vision_reader
from treadle.cores.reading.vision.reader import VisionReader
from treadle.testing import Scripted
from treadle.types.job import Job
from treadle_multimodal.document.layout.page import lay_out

SIZE = (500, 500)  # so that a location is a pixel
PAGE, BOXES = drawn(size=SIZE, spacing=120)
LOOP = "the reader began to repeat itself and was stopped, so some text may be missing"


def element(text, box, tag="text"):
    return f"<{tag}>{''.join(f'<loc_{round(value)}>' for value in box)}{text}</{tag}>\n"


def line(text):
    first, *_, last = text.split()
    return element(text, (*BOXES[first][:2], *BOXES[last][2:]))


WHOLE = "".join(map(line, LINES))


class Slow(Scripted):
    """Gives one token each time it is asked, counts them, and is unsure of the token `4471`."""

    given = 0

    def submit(self, request):
        waiting, job = super().submit(request).take(), Job()

        def when_ready(wake, each):
            update = waiting.pop(0)
            self.given += 1
            update.logprobs = [
                replace(one, logprob=math.log(0.4)) if "4471" in one.token else one for one in update.logprobs
            ]
            job.put(update, last=not waiting)
            wake()

        job.when_ready = when_ready
        return job


def read(page, *script, doctags=True):
    """The recognition, its laid-out lines, and the model."""
    model = Slow([*script, "", ""])
    recognition = VisionReader(model, "doctags" if doctags else "text").recognize(page)
    text = lay_out(recognition.words, *page.size, recognition.skew)[0]
    return recognition, [" ".join(row.replace("|", " ").split()) for row in text.splitlines() if row], model


@pytest.mark.parametrize("page", [PAGE, ImageOps.invert(PAGE)])
def test_elements_become_words_with_boxes_and_scores(page):
    recognition, rows, model = read(page, f"<doctag>{WHOLE}</doctag>")
    assert (rows, recognition.notices, len(model.requests)) == (LINES, [], 1)
    for word in recognition.words:
        assert np.multiply(word.box, 500) == pytest.approx(BOXES[word.text], abs=15)
        assert word.score == pytest.approx(0.4 if word.text == "4471" else 1)


def test_a_paragraph_is_broken_where_its_print_is():
    assert read(PAGE, element(" ".join(LINES), (25, 25, 400, 430)))[1] == LINES


def test_a_table_keeps_its_rows_and_empty_cells():
    cells = "<ched>Item<ched>Debit<ched>Credit<nl><fcel>Bolts M8<fcel>20.00<ecel><nl><fcel>Delivery<ecel><fcel>5.00<nl>"
    page, _ = drawn(
        ["Item Debit Credit amount", "Bolts M8 20.00 amount", "Delivery 5.00 amount"], SIZE, 38, spacing=150
    )
    recognition, rows, _ = read(page, element(cells, (25, 25, 480, 400), "otsl"))
    lefts = {word.text: word.box[0] for word in recognition.words}
    assert rows == ["Item Debit Credit", "Bolts M8 20.00", "Delivery 5.00"]
    assert lefts["20.00"] == lefts["Debit"] < lefts["5.00"] == lefts["Credit"]


def test_printed_angle_brackets_stay_and_a_pictures_class_goes():
    script = WHOLE.replace("Ltd", "<NOTE>") + element("<logo>", (30, 30, 90, 60), "picture")
    assert read(PAGE, script)[1] == ["Northwind Paper <NOTE>", *LINES[1:]]


def test_a_dropped_line_is_shown_again_alone(monkeypatch):
    shown = []
    monkeypatch.setattr(vision_reader, "Image", lambda picture: shown.append(picture) or treadle.Image(picture))
    recognition, rows, _ = read(PAGE, WHOLE.replace(line(LINES[2]), ""), element(LINES[2], (0, 0, 500, 500)))
    assert (rows, recognition.notices) == (LINES, [])
    left, top, right, bottom = ImageOps.invert(shown[1].convert("L")).getbbox()
    assert (right - left, bottom - top) == pytest.approx(np.subtract(BOXES["20.00"][2:], BOXES["Bolts"][:2]), abs=4)


def test_the_dropped_end_of_a_line_is_shown_again():
    first = WHOLE.replace(line(LINES[2]), element("Bolts", BOXES["Bolts"]))
    assert read(PAGE, first, element("10 20.00", (0, 0, 500, 500)))[1] == LINES


def test_a_rule_of_dashes_is_not_missing_text():
    page = PAGE.copy()
    for x in range(30, 400, 20):
        page.paste("black", (x, 100, x + 14, 103))
    recognition, rows, model = read(page, WHOLE)
    assert (rows, recognition.notices, len(model.requests)) == (LINES, [], 1)


def test_more_text_than_its_print_could_hold_is_dropped():
    invented = element(" ".join(f"word{number}" for number in range(40)), (*BOXES["Bolts"][:2], *BOXES["20.00"][2:]))
    assert read(PAGE, WHOLE.replace(line(LINES[2]), invented))[1] == [*LINES[:2], LINES[3]]


def test_a_line_that_is_dropped_twice_is_noticed():
    recognition, *_ = read(PAGE, WHOLE.replace(line(LINES[2]), ""))
    assert recognition.notices == ["the reader gave no text for 1 marked area, between 55% and 59% of the way down"]


def test_text_where_nothing_is_printed_is_dropped():
    assert read(PAGE, WHOLE + element("Paid in cash", (30, 425, 200, 445)))[1] == LINES  # just below a line


@pytest.mark.parametrize(
    "loop",
    [
        line(LINES[3]) * 30,
        "".join(element("Thank you", (420 + step, 470, 421 + step, 490)) for step in range(30)),
    ],
    ids=["in one place", "across blank paper"],
)
def test_a_loop_of_elements_is_stopped_early(loop):
    recognition, rows, model = read(PAGE, WHOLE + loop)
    assert (rows, recognition.notices) == (LINES, [LOOP])
    assert model.given < 250


@pytest.mark.parametrize("doctags", [True, False])
def test_a_loop_within_a_line_is_stopped_early(doctags):
    text = WHOLE.removesuffix("</text>\n") if doctags else "\n".join(LINES)
    recognition, rows, model = read(PAGE, text + " and on" * 400, doctags=doctags)
    assert (rows, recognition.notices[0]) == ([*LINES[:3], LINES[3] + " and on"], LOOP)
    assert model.given < 250


def rows_as(kind, count):
    if kind == "elements":
        return "".join(element("Bolts 20.00", (30, 35 + 36 * row, 420, 60 + 36 * row)) for row in range(count))
    if kind == "table":
        return element("<fcel>Bolts<fcel>20.00<nl>" * count, (25, 30, 450, 460), "otsl")
    return "Bolts 20.00\n" * count


REPEATED = drawn(["Bolts 20.00"] * 12, (500, 500), 32, (30, 26), 36)[0].resize((1000, 500)).crop((0, 0, *SIZE))


@pytest.mark.parametrize("kind", ["elements", "table", "plain"])
def test_rows_that_really_repeat_are_kept(kind):
    recognition, rows, _ = read(REPEATED, rows_as(kind, 12), doctags=kind != "plain")
    assert (rows, LOOP in recognition.notices) == (["Bolts 20.00"] * 12, False)


@pytest.mark.parametrize("kind", ["table", "plain"])
def test_more_repeats_than_the_page_has_room_for_are_a_loop(kind):
    recognition, rows, model = read(REPEATED, rows_as(kind, 200), doctags=kind != "plain")
    assert (rows, recognition.notices[0]) == (["Bolts 20.00"], LOOP)
    assert model.given < 300  # of a thousand or more


def test_tokens_are_bounded_by_the_print():
    recognition, _, model = read(PAGE, " ".join(map(str, range(5000))), doctags=False)
    assert model.given < 1000
    assert "was stopped after" in recognition.notices[0]


def test_plain_text_keeps_its_lines_and_says_that_boxes_are_not_exact():
    recognition, rows, _ = read(PAGE, "```text\n" + "\n\n".join(LINES) + "\n```", doctags=False)
    assert (rows, recognition.notices) == (LINES, ["the words' boxes are not exact: scripted gives no places"])


def test_far_too_little_text_is_noticed():
    assert "wrote much less than is printed" in read(PAGE, "Northwind", doctags=False)[0].notices[-1]


@pytest.mark.parametrize(("quarter_turns", "script"), [(1, [WHOLE]), (2, ["", WHOLE]), (3, ["", WHOLE])])
def test_a_turned_page_is_made_upright(quarter_turns, script):
    recognition, rows, _ = read(PAGE.rotate(-90 * quarter_turns), *script)
    assert (rows, recognition.quarter_turns) == (LINES, quarter_turns)


def test_a_small_skewed_receipt_is_shown_level_and_boxed_where_it_lies():
    page = Image.new("RGB", (1500, 1500), "white")
    page.paste(PAGE.rotate(-6, Image.Resampling.BICUBIC, fillcolor="white"), (900, 100))
    recognition, rows, _ = read(page, "\n".join(LINES), doctags=False)
    assert (rows, math.degrees(recognition.skew)) == (LINES, pytest.approx(6, abs=0.6))
    assert np.multiply(recognition.words[0].box[:2], 1500) == pytest.approx((953, 113), abs=45)


def test_a_blank_page_is_not_shown_to_the_model():
    recognition, _, model = read(Image.new("RGB", SIZE, "white"), "Once upon a time")
    assert (list(recognition.words), model.requests) == ([], [])


PIECES = ["<text>", "</text>", "<otsl>", "<fcel>", "<ecel>", "<nl>", "<loc_30>", "<loc_999>", "<loc_", "é", " ", "\n"]


@given(st.lists(st.sampled_from([*PIECES, "<text><loc_400><loc_400><loc_0><loc_0>", "<a><loc_9>" + "<loc_9>" * 3])))
def test_any_markup_gives_boxes_on_the_page(pieces):
    for word in read(PAGE.reduce(2), "".join(pieces))[0].words:
        left, top, right, bottom = word.box
        assert 0 <= left <= right <= 1 and 0 <= top <= bottom <= 1


def test_any_vision_model_runs_on_the_engine(tmp_path):
    with closing(open_reader(built("idefics3", tmp_path)[0], open_core)) as load:
        recognition = load().recognize(drawn(["42"], (90, 80))[0])
    assert any("boxes are not exact" in notice for notice in recognition.notices)
    assert all(0 <= word.score < 0.9 for word in recognition.words)  # its weights are random


@pytest.mark.slow
def test_the_fallback_model_reads_a_page():
    page, _ = drawn(size=(600, 400), spacing=70)
    with closing(open_reader(FALLBACK_MODEL, open_core)) as load:
        recognition = load().recognize(page)
    assert lay_out(recognition.words, *page.size)[0].replace("|", " ").split() == " ".join(LINES).split()
    assert all(0.05 < word.score <= 1 for word in recognition.words)
