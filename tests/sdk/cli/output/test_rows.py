"""`extract --rows`."""

import codecs
import csv
import io
from pathlib import Path

import pytest
from pydantic import BaseModel

from treadle.cli.output.layouts import TableLayout

ROWS = "extract --schema s.json -m any --rows /items"
LAST = ["error", "review", "notices"]


def read(text):
    return list(csv.reader(io.StringIO(text, newline="")))


def table(schema, pointer, data, confidence=None):
    layout = TableLayout(schema, pointer, confidence is not None)
    return read(
        layout.header + layout.lines({"file": "f", "data": data, "notices": [], "confidence": confidence or {}})
    )


def test_a_row_for_each_element_and_no_file_missing(treadle):
    Path("a.txt").write_text('Receipt A\nTea, "green" loose  -2.50\nBag  3')
    items = [{"name": 'Tea, "green" loose', "price": "-2.50"}, {"price": "3"}]
    ran = treadle(f"{ROWS} a.txt b.txt absent.txt", {"shop": "A", "items": items}, {"shop": "B", "items": []})
    assert read(ran.out) == [
        ["file", "shop", "items.name", "items.price", *LAST],
        ["a.txt", "A", 'Tea, "green" loose', "-2.5", "", "", ""],
        ["a.txt", "A", "", "3", "", "", ""],
        ["b.txt", "B", "", "", "", "", ""],
        ["absent.txt", "", "", "", "cannot read absent.txt: No such file or directory", "", ""],
    ]


def test_a_cell_keeps_its_quotes_and_line_breaks():
    assert table({"properties": {"name": {}}}, "", {"name": 'Tea, "green"\nloose'})[1][1] == 'Tea, "green"\nloose'


def test_a_row_has_its_own_flags_and_those_of_its_file(treadle):
    Path("a.txt").write_text("Tea 2.50\nMilk 1.20")
    items = [{"name": "Tea", "price": "2.50"}, {"name": "Milk", "price": "9.99"}]
    ran = treadle(f"{ROWS} a.txt p.png", {"shop": "Harbour Books", "items": items}, {"shop": "P"})
    tea, milk, picture = csv.DictReader(io.StringIO(ran.out))
    assert tea["review"].startswith("/shop: ") and "/items" not in tea["review"]
    assert milk["review"].startswith(tea["review"] + "; /items/1/price: ") and "9.99" in milk["review"]
    assert (tea["notices"], milk["notices"]) == ("", "") and "no text was found in p.png" in picture["notices"]
    assert (ran.status, ran.err.splitlines()[-1]) == (0, "treadle: 2 to review")


@pytest.mark.parametrize("text", ["=1+1", "+44 20", "-x", "@SUM(A1)", "\t=1", "\r=1", " =1"])
def test_text_is_never_a_formula(text):
    layout = TableLayout({"properties": {text: {}}}, "", confidence=False)
    header, row = read(layout.header + layout.lines({"file": text, "data": {text: text}}))
    assert header[1] == row[0] == row[1] == "'" + text


def test_a_file_says_that_it_is_utf8_when_that_matters(treadle):
    job = "extract --schema s.json -m any -o out.csv"
    Path("a.txt").write_text("A sold x")
    Path("b.txt").write_text("Café")
    treadle(f"{job} a.txt", {"shop": "A", "items": [{"name": "x"}]})
    assert (
        Path("out.csv").read_bytes() == b'file,shop,items,error,review,notices\r\na.txt,A,"[{""name"": ""x""}]",,,\r\n'
    )
    treadle(f"{job} b.txt", {"shop": "Café"})
    assert Path("out.csv").read_bytes().startswith(codecs.BOM_UTF8)
    assert read(Path("out.csv").read_text("utf-8-sig"))[2] == ["b.txt", "Café", "", "", "", ""]


class Part(BaseModel):
    name: str
    tags: list[str]
    inside: "Part | None" = None


class Order(BaseModel):
    paid: bool
    parts: list[Part] | None


class Letter(BaseModel):
    file: str
    order: Order


def test_columns_follow_references_unions_and_recursion():
    part = {"name": "bolt", "tags": ["a"], "inside": {"name": "nut", "tags": []}}
    data = {"file": "7", "order": {"paid": True, "parts": [part]}}
    assert dict(zip(*table(Letter.model_json_schema(), "/order/parts", data), strict=True)) == {
        "file": "f",
        "data.file": "7",
        "order.paid": "true",
        "order.parts.name": "bolt",
        "order.parts.tags": '["a"]',
        "order.parts.inside": '{"name": "nut", "tags": []}',
        "error": "",
        "review": "",
        "notices": "",
    }


def test_an_answer_that_is_itself_the_array():
    schema = {"type": "array", "items": {"type": "string"}}
    assert table(schema, "/", ["x", "y"]) == [["file", "value", *LAST], ["f", "x", "", "", ""], ["f", "y", "", "", ""]]


def test_each_cell_has_its_confidence():
    schema = {"properties": {"tags": {"type": "array"}, "a/b": {"type": "array"}}}
    confidence = {"/tags/0": 0.9, "/tags/1": 0.4, "/a~1b/0": 0.7, "/a~1b/1": 0.2}
    header, *rows = table(schema, "/a~1b", {"tags": [1, 2], "a/b": [5, 6]}, confidence)
    assert header == ["file", "tags", "a/b", "confidence.tags", "confidence.a/b", *LAST]
    assert [row[2:5] for row in rows] == [["5", "0.4", "0.7"], ["6", "0.4", "0.2"]]


def test_a_value_that_has_no_column_is_reported(treadle):
    Path("a.txt").write_text("Receipt A\nTea, large")
    ran = treadle(f"{ROWS} a.txt", {"shop": "A", "items": [{"name": "Tea", "size": "large"}]})
    assert '/items/0/size ("large")' in ran.err
