"""The PP-OCR reader, on pages that are drawn here so that every word's place is known."""

import io
import itertools
import math
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFilter, ImageFont, ImageOps

from treadle_multimodal.document.ppocr import PPOCRReader
from treadle_multimodal.document.ppocr.lines import TextLine
from treadle_multimodal.document.ppocr.noise import without_noise
from treadle_multimodal.document.ppocr.recognizer import LineReading, RecognizedCharacter
from treadle_multimodal.document.ppocr.scale import _printed_region
from treadle_multimodal.document.ppocr.words import split_words

LINES = ["Northwind Paper Ltd", "Invoice 4471 of 23/01/2018", "Bolts 10 20.00", "Total due 1,234.56"]
WORDS = sorted(" ".join(LINES).split())


@pytest.fixture(scope="module")
def reader(reader_folder):
    return PPOCRReader(reader_folder / "det", reader_folder / "rec")


def drawn(lines=LINES, size=(420, 220), font_size=24, origin=(30, 30), spacing=40):
    """A page, and the box in pixels of each word's ink."""
    page, font, boxes = Image.new("RGB", size, "white"), ImageFont.load_default(font_size), {}
    draw = ImageDraw.Draw(page)
    for row, line in enumerate(lines):
        x, y = origin[0], origin[1] + row * spacing
        for word in line.split():
            draw.text((x, y), word, "black", font)
            boxes[word] = draw.textbbox((x, y), word, font)
            x += font.getlength(word) + font_size / 2
    return page, boxes


def texts(recognition):
    return sorted(word.text for word in recognition.words)


def assert_placed(recognition, boxes, size, tolerance=7):
    assert texts(recognition) == sorted(boxes)
    for word in recognition.words:
        assert np.multiply(word.box, size * 2) == pytest.approx(boxes[word.text], abs=tolerance), word.text


@pytest.mark.parametrize("quarter_turns", range(4))
def test_each_word_has_its_own_box_on_the_upright_page(reader, quarter_turns):
    page, boxes = drawn()
    recognition = reader.recognize(page.rotate(-90 * quarter_turns, expand=True))
    assert (recognition.quarter_turns, list(recognition.notices)) == (quarter_turns, [])
    assert recognition.skew == pytest.approx(0, abs=0.01)
    assert_placed(recognition, boxes, page.size)


def test_an_upright_page_has_each_line_read_once(reader, monkeypatch):
    read, lines = reader._recognizer.read, []
    monkeypatch.setattr(reader._recognizer, "read", lambda page, line: lines.append(line) or read(page, line))
    reader.recognize(drawn()[0])
    assert len(lines) == len(LINES)


@pytest.mark.parametrize(("degrees", "quarter_turns"), [(4, 0), (-25, 0), (96, 1)])
def test_a_skewed_page_is_read_along_its_lines(reader, degrees, quarter_turns):
    page = drawn()[0].rotate(-degrees, Image.Resampling.BICUBIC, expand=True, fillcolor="white")
    recognition = reader.recognize(page)
    assert (texts(recognition), recognition.quarter_turns) == (WORDS, quarter_turns)
    assert math.degrees(recognition.skew) == pytest.approx(degrees - 90 * quarter_turns, abs=0.7)


def test_light_print_on_a_dark_page(reader):
    page, boxes = drawn()
    assert_placed(reader.recognize(ImageOps.invert(page).convert("L")), boxes, page.size)


def test_a_long_receipt_loses_and_doubles_no_line(reader):
    page, boxes = drawn([f"A{row}7 {row + 300}.45" for row in range(60)], (200, 2200), 22, spacing=35)
    assert_placed(reader.recognize(page), boxes, page.size)


def test_small_print_in_the_corner_of_a_large_scan(reader):
    page, boxes = drawn(size=(3500, 5000), origin=(3000, 4700))
    assert_placed(reader.recognize(page), boxes, page.size)


def test_print_too_small_for_the_first_pass_gets_a_second(reader):
    page, boxes = drawn(size=(2400, 2400), font_size=18, origin=(100, 100), spacing=22)
    ImageDraw.Draw(page).ellipse((2380, 2380, 2399, 2399), "gray")  # so that there is no plain margin to cut off
    assert_placed(reader.recognize(page), boxes, page.size)


@pytest.mark.parametrize("note", [None, "7", "Page 2"])
def test_the_second_pass_leaves_out_dust_and_the_scanners_edge_but_no_print(note):
    page = drawn(size=(1500, 1500), font_size=18, origin=(100, 100), spacing=22)[0]
    draw = ImageDraw.Draw(page)
    for x, y in itertools.product(range(11, 1450, 171), repeat=2):
        draw.ellipse((x, y, x + 2, y + 2), "black")
    draw.line((1495, 0, 1495, 1499), "black", 2)
    if note:  # faint, and not among the first pass's lines
        draw.text((900, 1200), note, "silver", ImageFont.load_default(18))
    page.save(file := io.BytesIO(), "JPEG")
    left, top, right, bottom = _printed_region(
        Image.open(file), (0, 0, 1500, 1500), 1.0, [TextLine(190, 110, 180, 20, 0)]
    )
    assert 50 < left < 100 and 50 < top < 100
    assert (910 < right < 1000 and 1218 < bottom < 1260) if note else (right < 400 and bottom < 250)


def test_a_tiny_picture(reader):
    assert texts(reader.recognize(drawn(["MILL 42"], (46, 13), 10, (1, 0))[0])) == ["42", "MILL"]


def test_a_very_long_line(reader):
    page, boxes = drawn([" ".join(f"part{number}" for number in range(20, 50))], (2300, 60), 20, (10, 15))
    assert_placed(reader.recognize(page), boxes, page.size)


@pytest.mark.parametrize("degrees", [90, 270])
def test_a_sideways_note_on_an_upright_page(reader, degrees):
    page = drawn(size=(460, 220))[0]
    page.paste(drawn(["Copy for buyer"], (200, 40), origin=(10, 5))[0].rotate(degrees, expand=True), (410, 10))
    recognition = reader.recognize(page)
    assert (texts(recognition), recognition.quarter_turns) == (sorted([*WORDS, "Copy", "for", "buyer"]), 0)


def test_a_column_of_digits_that_was_found_as_one_line_is_read_by_rows(reader):
    page, _ = drawn(["2", "4", "3", "5"], (80, 160), spacing=26)
    readings = reader._read_tall(page, TextLine(37, 85, 112, 24, math.pi / 2), 0.0)
    assert [[character.text for character in one.characters] for one in readings] == [["2"], ["4"], ["3"], ["5"]]


def test_blurred_print_scores_lower(reader):
    page = drawn()[0]
    sharp, blurred = (reader.recognize(one).words for one in (page, page.filter(ImageFilter.GaussianBlur(3))))
    assert min(word.score for word in blurred) < 0.8 < min(word.score for word in sharp)


def noise(width, height):
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8))


@pytest.mark.parametrize(
    "picture",
    [Image.new("RGB", (900, 1200), "white"), Image.new("1", (1, 1)), noise(300, 300), noise(3000, 2), noise(2, 2)],
)
def test_a_picture_of_nothing_has_no_words(reader, picture):
    recognition = reader.recognize(picture)
    assert (texts(recognition), recognition.quarter_turns, list(recognition.notices)) == ([], 0, [])


@pytest.mark.parametrize("name", ["china.jpg", "flower.jpg"])
def test_a_photo_has_no_words(reader, name):
    photo = pytest.importorskip("sklearn.datasets").load_sample_image(name)
    assert texts(reader.recognize(Image.fromarray(photo))) == []


def test_threads_get_the_same_words(reader):
    pages = [drawn(LINES[:count])[0] for count in (1, 2, 3)]
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(reader.recognize, pages)) == list(map(reader.recognize, pages))


def test_lines_past_the_models_limit_are_noticed(reader, monkeypatch):
    monkeypatch.setattr(reader._detector.settings, "max_candidates", 1)
    recognition = reader.recognize(drawn()[0])
    assert texts(recognition) == sorted(LINES[0].split())
    assert list(recognition.notices) == ["only the first 1 of 4 pieces of text were read"]


def test_one_thread_is_all_that_runs_when_one_is_asked_for_and_telemetry_is_off(reader_folder):
    program = """
import os, sys, pathlib, psutil
from treadle_multimodal.document.ppocr import PPOCRReader
before, folder = psutil.Process().num_threads(), pathlib.Path(sys.argv[1])
reader = PPOCRReader(folder / "det", folder / "rec")
print(psutil.Process().num_threads() - before, os.environ["ORT_DISABLE_TELEMETRY"])
"""
    variables = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    command = [sys.executable, "-c", program, reader_folder]
    assert subprocess.check_output(command, env=variables | {"TREADLE_THREADS": "1"}, text=True).split() == ["0", "1"]


def reading(text, probability=1.0, gaps=None, spaces=None, runners_up=None):
    """A line whose characters are bars, 10 wide and 4 apart, but for the `gaps` before some of them."""
    crop, characters, x = Image.new("RGB", (400, 48), "white"), [], 6
    for index, letter in enumerate(text):
        x += (gaps or {}).get(index, 4)
        ImageDraw.Draw(crop).rectangle((x, 9, x + 9, 38), "black")
        runner_up = (runners_up or {}).get(index, ("", 0.0))
        characters.append(RecognizedCharacter(letter, probability, x + 5, (spaces or {}).get(index, 0.0), runner_up))
        x += 10
    return LineReading(TextLine(200, 24, 400, 48, 0), crop, characters)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (reading("PAPERLTD", gaps={5: 13}, spaces={5: 0.2}), "PAPER LTD"),
        (reading("PAPERLTD", gaps={5: 13}), "PAPERLTD"),
        (reading("PAPERLTD", spaces={5: 0.4}), "PAPERLTD"),
        (reading("1220.00", gaps={2: 40}), "12 20.00"),
        (reading("1220.00", gaps={2: 13}, spaces={2: 0.2}), "1220.00"),
        (reading("29O", 0.6, runners_up={2: ("0", 0.3)}), "290"),
        (reading("29B", 0.99, runners_up={2: ("8", 0.01)}), "29B"),
        (reading("Te1", 0.6, runners_up={2: ("l", 0.3)}), "Tel"),
        (reading("No：5"), "No:5"),
        (reading("合计：5"), "合计：5"),
    ],
)
def test_words_are_cut_and_spelt_by_the_evidence(line, expected):
    assert " ".join(word.text for word in split_words(line, (400, 48))) == expected


def test_a_character_that_was_second_choice_keeps_its_word_in_doubt():
    [word] = split_words(reading("29O", 0.6, runners_up={2: ("0", 0.3)}), (400, 48))
    assert word.score == 0.3


def test_doubtful_characters_count_only_beside_clear_ones_of_their_script():
    clear, doubtful, stain = reading("Total"), reading("Qty", 0.6), reading("一二", 0.7)
    assert without_noise([clear, clear, doubtful, stain]) == ([clear, clear, doubtful], 0)
    assert without_noise([doubtful, stain]) == ([], 2)
    assert stain in without_noise([reading("合计"), stain])[0]


@pytest.mark.parametrize(
    ("file", "printed"),
    [
        ("003.jpg", ["YONGFATT ENTERPRISE", "81100 JOHOR BAHRU", "25/12/2018", "80.90"]),
        ("135.jpg", ["ASO ELECTRICAL TRADING SDN BHD", "04/12/2017", "99.00"]),  # a skewed photo
    ],
)
def test_real_receipts(reader, shared, file, printed):
    text = " ".join(word.text for word in reader.recognize(Image.open(shared / "documents/receipts" / file)).words)
    assert [one for one in printed if one not in text] == []
