"""Reading `extract`'s output back, and correcting it."""

import csv
import fcntl
import json
import shutil
from pathlib import Path

import openpyxl
import pytest

from treadle import ServerError, TreadleError
from treadle.cli.output import results as results_module
from treadle.cli.output import views
from treadle.cli.output.results import ExtractOutput

ITEM = {"properties": {"name": {"type": "string"}, "price": {"type": "number"}}, "required": ["price"]}
FIELDS = {"code": {"type": "string"}, "date": {"type": "string", "format": "date"}}
SCHEMA = {"type": "object", "properties": FIELDS | {"items": {"type": "array", "items": ITEM}}}
TEA, MILK = {"name": "Tea", "price": 2.5}, {"name": "Milk", "price": 9.99}
A = {"code": "007", "date": "2024-03-25", "items": [TEA, MILK]}
B = {"code": "B2", "date": "2024-04-03", "items": [TEA]}
FIXED = A | {"items": [TEA, MILK | {"price": 1.2}]}
OUTPUTS = ["out.jsonl", "out.csv", "out.csv --rows /items", "out.xlsx", "out.xlsx --rows /items"]


def answer(data):
    return data | {"items": [item | {"price": str(item["price"])} for item in data["items"]]}


@pytest.fixture
def extract(treadle):
    """Extracts A, whose milk has a price that is not printed and so is flagged, and B."""
    Path("s.json").write_text(json.dumps(SCHEMA))
    Path("a.txt").write_text("Code 007\nDate 2024-03-25\nTea 2.50\nMilk 1.20")
    Path("b.txt").write_text("Code B2\nDate 2024-04-03\nTea 2.50")

    def run(output, script=(A, B)):
        script = [answer(it) if isinstance(it, dict) else it for it in script]
        return treadle(f"extract --schema s.json -m any a.txt b.txt --confidence {output and '-o ' + output}", *script)

    return run


def opened(output):
    return ExtractOutput(Path(output.split()[0]))


def data(results):
    return [record.get("data") for record in results.records]


def edit(path, change, delimiter=","):
    """Saves a table again, with `change` applied to its list of rows."""
    if path.endswith(".csv"):
        rows = change(list(csv.reader(Path(path).read_text().splitlines())))
        with Path(path).open("w", newline="") as file:
            csv.writer(file, delimiter=delimiter).writerows(rows)
        return
    rows, workbook = [list(row) for row in openpyxl.load_workbook(path).active.values], openpyxl.Workbook()
    for row in change(rows):
        workbook.active.append(row)
    workbook.save(path)


@pytest.mark.parametrize("output", OUTPUTS)
def test_a_correction_reaches_the_file_and_outlasts_a_rerun(extract, output):
    extract(output)
    results = opened(output)
    assert (data(results), results.schema) == ([A, B], SCHEMA)
    assert list(results.records[0]["review"]) == ["/items/1/price"]
    results.correct(0, FIXED | {"code": "008"})
    assert extract(output, ()).status == 0
    record = opened(output).records[0]
    assert record == results.records[0] and (record["review"], record["reviewed"]) == ({}, True)
    assert "/date" in record["sources"] and "/code" not in record["sources"] | record["confidence"]
    Path(output.split()[0] + ".resume").unlink()
    assert opened(output).records[0]["data"]["code"] == "008"


def test_sources_follow_an_element_that_moves_up(extract):
    extract("out.jsonl")
    results = opened("out.jsonl")
    results.correct(0, A | {"items": [MILK]})
    assert results.records[0]["sources"]["/items/0/name"][0]["text"] == "Milk"


@pytest.mark.parametrize("output", OUTPUTS)
def test_a_kill_between_the_journal_and_the_file_loses_nothing(extract, output, monkeypatch):
    def killed(path):
        raise KeyboardInterrupt

    extract(output)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(views, "atomic_write", killed)
        opened(output).correct(0, FIXED)
    assert data(opened(output)) == [FIXED, B]
    assert extract(output, ()).status == 0 and data(opened(output)) == [FIXED, B]


def test_a_large_workbook_is_written_on_closing(extract, monkeypatch):
    monkeypatch.setattr(results_module, "MAX_RECORDS_WRITTEN_AT_ONCE", 1)
    extract("out.xlsx")
    before = Path("out.xlsx").read_bytes()
    opened("out.xlsx").correct(1, B | {"code": "B3"})
    assert Path("out.xlsx").read_bytes() == before
    opened("out.xlsx").close()
    assert openpyxl.load_workbook("out.xlsx").active["B3"].value == "B3"


def test_a_failed_file_can_be_typed_in(extract):
    extract("out.csv", (A, ServerError("a step failed")))
    opened("out.csv").correct(1, B)
    assert extract("out.csv", ()).status == 0
    assert data(opened("out.csv")) == [A, B] and "failed" not in Path("out.csv").read_text()


@pytest.mark.parametrize("locked", ["out.jsonl.resume", "out.jsonl"])
def test_a_correction_is_refused_while_a_run_writes(extract, locked):
    extract("out.jsonl")
    with Path(locked).open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        with pytest.raises(TreadleError, match=r"another run is writing out\.jsonl"):
            opened("out.jsonl").correct(0, FIXED)
    assert data(opened("out.jsonl")) == [A, B]


def test_what_changed_since_opening_is_kept(extract):
    extract("out.jsonl", (A, ServerError("a step failed")))
    results = opened("out.jsonl")
    extract("out.jsonl", (B,))
    results.correct(0, FIXED)
    with pytest.raises(TreadleError, match="changed since it was opened"):
        results.correct(1, A)
    assert data(opened("out.jsonl")) == [FIXED, B]


@pytest.mark.parametrize("path", ["out.csv", "out.xlsx"])
def test_a_persons_edits_are_read_and_kept(extract, path):
    def change(rows):
        header, _, milk, b = rows
        milk[4] = 1.2
        return [[*header, "mine"], b, [*milk, "paid"]]

    extract(f"{path} --rows /items")
    edit(path, change)
    results = opened(path)
    assert data(results) == [B, A | {"items": [MILK | {"price": 1.2}]}]
    assert results.records[1]["review"] == {} and "/code" in results.records[1]["sources"]
    results.correct(0, B | {"items": [MILK, TEA]})
    results.correct(1, A | {"items": [MILK | {"price": 1.25}]})
    assert data(opened(path)) == data(results) and opened(path).records[1]["reviewed"]
    results.correct(0, B | {"items": []})
    assert data(opened(path)) == data(results)
    edit(path, lambda rows: [row for row in rows if row[-1] in ("mine", "paid")])
    assert data(opened(path)) == [A | {"items": [MILK | {"price": 1.25}]}]


def test_a_spreadsheets_spelling_is_no_edit(extract):
    spellings = {"007": "7", "2024-03-25": "25.03.2024", "2024-04-03": "04.03.2024", "2.5": "2,5", "9.99": "9,99"}
    extract("out.csv --rows /items")
    edit("out.csv", lambda rows: [[spellings.get(cell, cell) for cell in row] for row in rows], ";")
    assert data(opened("out.csv")) == [A, B | {"date": "2024-03-04"}]


@pytest.mark.parametrize(("cell", "price"), [("1,200.5", 1200.5), ("$1,200", 1200), ("(2.25)", -2.25), ("n/a", "n/a")])
def test_an_edited_cell_has_its_type_or_a_flag(extract, cell, price):
    extract("out.csv --rows /items")
    spellings = {"9.99": cell, "2024-03-25": "26 Mar 2024", "2024-04-03": "45385"}
    edit("out.csv", lambda rows: [*([spellings.get(it, it) for it in row] for row in rows), ["Total", "", "", "", 9]])
    results = opened("out.csv")
    assert data(results) == [A | {"date": "2024-03-26", "items": [TEA, MILK | {"price": price}]}, B]
    assert list(results.records[0]["review"]) == ["/items/1/price"] * (cell == "n/a")


def test_a_formula_in_a_record_is_not_saved_without_its_result(extract):
    extract("out.xlsx")
    edit("out.xlsx", lambda rows: [["=1+1" if cell == "B2" else cell for cell in row] for row in rows])
    with pytest.raises(TreadleError, match=r"cell B3 of .* is a formula"):
        opened("out.xlsx").correct(0, FIXED)


def test_rows_are_not_moved_under_formulas(extract):
    extract("out.xlsx --rows /items")
    workbook = openpyxl.load_workbook("out.xlsx")
    workbook.create_sheet("Mine")["A1"] = "=SUM(Records!E2:E4)"
    workbook.save("out.xlsx")
    results = opened("out.xlsx")
    with pytest.raises(TreadleError, match="has formulas"):
        results.correct(0, A | {"items": [TEA]})
    results.correct(0, FIXED)
    workbook = openpyxl.load_workbook("out.xlsx")
    assert workbook["Mine"]["A1"].value == "=SUM(Records!E2:E4)"
    assert (workbook["Records"]["E3"].value, workbook["Records"]["E3"].comment) == (1.2, None)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_redirected_output_needs_no_journal(extract, encoding):
    Path("saved.txt").write_text(extract("").out + '{"file": "c.t', encoding)
    results = ExtractOutput(Path("saved.txt"))
    assert (data(results), results.schema) == ([A, B], None)
    results.correct(0, FIXED)
    assert data(ExtractOutput(Path("saved.txt"))) == [FIXED, B] and not Path("saved.txt.resume").exists()


def test_a_table_with_no_journal_gives_its_text(extract):
    extract("out.csv --rows /items")
    Path("out.csv.resume").unlink()
    results = opened("out.csv")
    assert data(results) == [answer(A), answer(B)]
    results.correct(1, B | {"items": [TEA, MILK]})
    assert data(opened("out.csv")) == [answer(A), answer(B | {"items": [TEA, MILK]})]


@pytest.mark.parametrize("has_journal", [True, False])
def test_inputs_are_found_from_another_folder(extract, has_journal, tmp_path, monkeypatch):
    Path("below").mkdir()
    extract("below/out.jsonl")
    if not has_journal:
        Path("below/out.jsonl.resume").unlink()
    monkeypatch.chdir("/")
    results = ExtractOutput(tmp_path / "below/out.jsonl")
    assert [results.locate(record) for record in results.records] == [tmp_path / "a.txt", tmp_path / "b.txt"]


@pytest.mark.parametrize("name", ["out.csv", "out.jsonl"])
def test_the_first_releases_results_can_be_corrected_and_resumed(treadle, shared, name, monkeypatch):
    for file in (name, f"{name}.resume", "a.txt", "b.txt", "schema.json"):
        shutil.copyfile(shared / "stored/01e9f75" / file, file)
    right = [{"shop": "Mill Bakery", "total": 4.5}, {"shop": "Harbour Books", "total": 12.5}]
    opened(name).correct(1, right[1])
    job = (
        f"extract --schema schema.json -m HuggingFaceTB/SmolLM2-135M-Instruct --quantization int8 -o {name} a.txt b.txt"
    )
    assert treadle(job).status == 0
    assert data(opened(name)) == right and opened(name).schema
