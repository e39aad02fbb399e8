"""`extract -o out.xlsx`."""

import os
import zipfile
from datetime import datetime, time
from pathlib import Path

import openpyxl
import pytest
from openpyxl.utils.escape import unescape

from treadle import TreadleError
from treadle.cli.output import workbook
from treadle.cli.output.files import OutputFile
from treadle.cli.output.layouts import TableLayout
from treadle.cli.output.results import ExtractOutput

JOB = "extract --schema s.json -m any -o out.xlsx"
OUT = Path("out.xlsx")
A, B, C = ({"shop": name} for name in "ABC")


def rows():
    return list(openpyxl.load_workbook(OUT).active.values)[1:]


def write(schema, *records):
    """Writes each record's data as a file's result, and gives the sheet."""
    output = OutputFile(OUT, {}, schema, TableLayout(schema, "", confidence=False), overwrite=True)
    with output.writing():
        for number, data in enumerate(records):
            output.write([{"file": str(number), "data": data, "review": {}, "notices": []}], "digest")
    output.close()
    return openpyxl.load_workbook(OUT).active


VALUES = [
    ({"type": "string", "format": "date"}, "2024-03-25", datetime(2024, 3, 25), "yyyy-mm-dd"),
    ({"anyOf": [{"format": "date"}, {"type": "null"}]}, "1899-12-31", "1899-12-31", "@"),
    (
        {"format": "date-time"},
        "2024-03-25T09:30:00+02:00",
        datetime(2024, 3, 25, 9, 30),
        'yyyy-mm-dd hh:mm:ss" +02:00"',
    ),
    ({"format": "time-local"}, "09:30:00", time(9, 30), "hh:mm:ss"),
    ({"type": "string"}, "2024-03-25", "2024-03-25", "@"),
    ({"type": "string"}, "007", "007", "@"),
    ({"type": "number"}, -1234.5, -1234.5, "General"),
    ({"type": "integer"}, 4006381333931, 4006381333931, "0"),
    ({"type": "integer"}, 12345678901234567, "12345678901234567", "@"),
    ({"type": "boolean"}, False, False, "General"),
    ({"type": "array"}, ["é", 1], '["é", 1]', "@"),
    ({}, "=HYPERLINK(A1)", "=HYPERLINK(A1)", "@"),
    ({}, "#N/A", "#N/A", "@"),
    ({}, "a\x00\x1b\r\n_x0041_\uffff", "a_x0000__x001B__x000D_\n_x005F_x0041__xFFFF_", "@"),
    ({}, "𝄞" * 20_000, "𝄞" * 16_383 + "…", "@"),
]


def test_each_value_has_its_type_and_reads_back_the_same(treadle):
    schema = {"properties": {f"={index}": case[0] for index, case in enumerate(VALUES)}}
    data = {f"={index}": case[1] for index, case in enumerate(VALUES)}
    sheet = write(schema, data)
    cells = sheet[2][1 : len(VALUES) + 1]
    assert [(cell.value, cell.number_format) for cell in cells] == [case[2:] for case in VALUES]
    assert unescape(cells[-2].value) == VALUES[-2][1] and "from 20,000 characters" in cells[-1].comment.text
    assert {cell.data_type for row in sheet.rows for cell in row}.isdisjoint("fe")
    assert b"<f>" not in zipfile.ZipFile(OUT).read("xl/worksheets/sheet1.xml")
    sheet.parent.save(OUT)
    assert ExtractOutput(OUT).records[0]["data"] == data


def test_flagged_cells_are_marked_under_a_frozen_header(treadle):
    Path("a.txt").write_text("A\nGreen tea, loose, one pound 2.50\nMilk 1.20")
    items = [{"name": "Green tea, loose, one pound", "price": "2.50"}, {"name": "Milk", "price": "9.99"}]
    assert treadle(f"{JOB} a.txt --rows /items --confidence", A | {"items": items}).status == 0
    sheet = openpyxl.load_workbook(OUT).active
    assert rows()[0][:4] == ("a.txt", "A", items[0]["name"], 2.5) and sheet["G2"].data_type == "n"
    marked = [cell for row in sheet.rows for cell in row if cell.comment or cell.fill.fill_type]
    assert [cell.coordinate for cell in marked] == ["D3"] and "9.99" in marked[0].comment.text
    assert sheet.freeze_panes == "B2" and sheet.column_dimensions["C"].width > len(items[0]["name"])
    assert OUT.stat().st_mode & 0o777 == 0o600


def test_a_kill_at_any_step_loses_and_doubles_nothing(treadle, monkeypatch):
    states, fsync = [], os.fsync

    def sync_and_look(descriptor):
        fsync(descriptor)
        states.append({path: path.read_bytes() for path in Path().glob("out.xlsx*")})

    with monkeypatch.context() as patch:
        patch.setattr("os.fsync", sync_and_look)
        treadle(f"{JOB} a.txt b.txt c.txt", A, B, C)
    whole = rows()
    assert [row[:2] for row in whole] == [("a.txt", "A"), ("b.txt", "B"), ("c.txt", "C")] and len(states) > 10
    for state in states:
        for path in Path().glob("*out.xlsx*"):
            path.unlink()
        for path, content in state.items():
            path.write_bytes(content)
        done = state[Path("out.xlsx.resume")].count(b'"key"')
        assert (treadle(f"{JOB} a.txt b.txt c.txt", *[A, B, C][done:]).status, rows()) == (0, whole)


def test_the_rows_written_in_all_are_a_few_times_the_jobs(treadle, monkeypatch):
    sizes, build = [], workbook.build_workbook

    def counted(table, results, path):
        sizes.append(len(results := list(results)))
        return build(table, results, path)

    monkeypatch.setattr(workbook, "build_workbook", counted)
    assert write({"properties": {"n": {}}}, *({"n": n} for n in range(100))).max_row == 101
    assert sum(sizes) < 5 * 100


def test_a_workbook_that_a_person_saved_is_left_as_it_is(treadle):
    treadle(f"{JOB} a.txt", A)
    edited = openpyxl.load_workbook(OUT)
    edited.create_sheet("Mine")
    edited.save(OUT)
    before = OUT.read_bytes()
    assert treadle(f"{JOB} a.txt b.txt").refused("was edited") and OUT.read_bytes() == before
    OUT.rename("mine.xlsx")
    assert treadle(f"{JOB} a.txt b.txt", B).status == 0 and len(rows()) == 2


def test_a_job_that_outgrows_a_sheet_goes_on_as_csv(treadle, monkeypatch):
    monkeypatch.setattr(workbook, "MAX_ROWS", 2)
    ran = treadle(f"{JOB} a.txt b.txt", A, B)
    assert ran.status == 2 and "rename out.xlsx.resume to out.csv.resume" in ran.err
    Path("out.xlsx.resume").rename("out.csv.resume")
    assert "2 already" in treadle(f"{JOB} a.txt b.txt -o out.csv").err


def test_a_damaged_workbook_is_refused_by_name(treadle):
    OUT.write_bytes(b"PK\x03\x04 cut")
    with pytest.raises(TreadleError, match=r"cannot read .*out\.xlsx"):
        ExtractOutput(OUT)
