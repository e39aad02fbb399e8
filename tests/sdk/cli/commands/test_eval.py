"""`treadle eval`."""

import json
from contextlib import closing
from pathlib import Path

import pytest

from treadle.cli.output.results import ExtractOutput


def write(name, lines):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text("".join(json.dumps(line) + "\n" for line in lines))


def scores(treadle, labels="l.jsonl", flags=""):
    ran = treadle(f"eval r.jsonl --labels {labels} --json {flags}")
    assert (ran.status, ran.loads) == (0, []), ran.err
    return json.loads(ran.out)


def counts(report):
    return {name: (field["right"], field["total"]) for name, field in report["fields"].items()}


RESULTS = [
    {"file": "a.txt", "data": {"shop": "ACME  Ltd", "day": "2024-04-03", "total": 1234.5}, "review": {}},
    {"file": "b.txt", "data": {"shop": "Müller", "day": "2024-12-25", "total": 7}, "review": {"/total": "unsure"}},
    {"file": "c.txt", "data": {"shop": "Bell", "day": None, "total": 3}, "review": {"/shop": "unsure"}},
]
LABELS = [
    {"file": "a.txt", "data": {"shop": "Acme Ltd", "day": "2024-04-03", "total": 1234.50}},
    {"file": "b.txt", "data": {"shop": "Müller", "day": "2024-12-25", "total": 70}},
    {"file": "c.txt", "data": {"shop": "Bell", "day": "2024-01-31", "total": 3.01}},
]
COUNTS = {"/total": (1, 3), "/day": (2, 3), "/shop": (3, 3)}


@pytest.fixture
def job(treadle):
    write("r.jsonl", RESULTS)
    write("l.jsonl", LABELS)
    return treadle


def test_fields_come_worst_first_with_examples_and_what_the_flags_caught(job):
    report = scores(job)
    assert list(counts(report).items()) == list(COUNTS.items())
    assert [report[name] for name in ("right", "total", "flagged", "caught")] == [6, 9, 2, 1]
    text = job("eval r.jsonl --labels l.jsonl").out
    assert text.splitlines()[1].split() == ["/total", "1/3", "33.3%", "1/2"]
    assert "Flags caught 1 of 3 errors" in text
    assert "  c.txt: 3, not 3.01\n  b.txt: 7, not 70 (flagged)" in text


@pytest.mark.parametrize(("minimum", "status"), [("0.66", 0), ("67%", 1), ("67", 2)])
def test_min_accuracy_sets_the_status(job, minimum, status):
    assert job(f"eval r.jsonl --labels l.jsonl --min-accuracy {minimum}").status == status


@pytest.mark.parametrize(
    "table",
    [
        b"file,shop,day,total,error\na.txt,Acme Ltd,2024-04-03,1234.5,\n"
        b"b.txt,M\xc3\xbcller,2024-12-25,70,\nc.txt,Bell,2024-01-31,3.01,\n",
        "Labels;;\r\n\r\nFile;shop;day;total\r\na.txt;Acme Ltd;03.04.2024;1.234,50\r\n;;;\r\n"
        "b.txt;Müller;25.12.2024;70,00\r\nc.txt;Bell;31.01.2024;3,01 €\r\n".encode("cp1252"),
        'file\tshop\tday\ttotal\ra.txt\tAcme Ltd\t4/3/2024\t"$1,234.50"\rb.txt\tMüller\t12/25/2024\t70\r'
        "c.txt\tBell\t1/31/2024\t3.01".encode("utf-16"),
    ],
)
def test_a_table_of_labels_as_a_spreadsheet_saves_it(job, table):
    Path("l.csv").write_bytes(table)
    assert counts(scores(job, "l.csv")) == COUNTS


def test_a_label_that_could_be_two_days_needs_a_locale(job):
    Path("l.csv").write_text("file,day\na.txt,03/04/2024\n")
    assert job("eval r.jsonl --labels l.csv").refused("a.txt: 03/04/2024 may be")
    assert counts(scores(job, "l.csv", "--locale en-GB")) == {"/day": (1, 1)}
    assert counts(scores(job, "l.csv", "--locale en-US")) == {"/day": (0, 1)}


@pytest.mark.parametrize(
    ("value", "label", "is_right"),
    [
        ("007", "7", False),
        ("007", 7, False),
        ("12.50", 12.5, True),
        (12345678901234567890, 12345678901234567891, False),
        (True, 1, False),
        (True, "TRUE", True),
        (0, None, False),
        (None, "", True),
        (-5, "5", False),
        (5, "5 or 6", False),
        ("1.5", "15", False),
        ("b", {"any_of": ["a", "B"]}, True),
        (10**400, 1.5, False),
        (1.5, 10**400, False),
    ],
)
def test_what_counts_as_right(treadle, value, label, is_right):
    write("r.jsonl", [{"file": "a.txt", "data": {"v": value, "unlabelled": 1}}])
    write("l.jsonl", [{"file": "a.txt", "data": {"v": label}}])
    assert counts(scores(treadle)) == {"/v": (is_right, 1)}


def test_a_missing_or_extra_row_costs_only_its_own_values(treadle):
    def items(*pairs):
        return {"items": [{"name": name, "price": price} for name, price in pairs]}

    data = items(("b", 2), ("c", 30), ("d", 4), ("d", 4), ("x", 9))
    write("r.jsonl", [{"file": "a.txt", "data": data, "review": {"/items/1/price": "unsure"}}])
    write("l.jsonl", [{"file": "a.txt", "data": items(("a", 1), ("b", 2), ("c", 3), ("d", 4))}])
    Path("l.csv").write_text("file,items.name,items.price\na.txt,a,1\na.txt,b,2\na.txt,c,3\na.txt,d,4\n")
    for labels in ("l.jsonl", "l.csv"):
        report = scores(treadle, labels)
        assert counts(report) == {"/items/*/price": (2, 5), "/items/*/name": (3, 5)}
        assert report["caught"] == 1


def test_files_that_failed_or_have_no_record_count_as_wrong(treadle):
    write("r.jsonl", [{"file": "a.txt", "error": "damaged"}, {"file": "p.png", "data": {"v": 1}}])
    write("l.jsonl", [{"file": name, "data": {"v": None}} for name in ("a.txt", "b.txt")])
    report = scores(treadle)
    assert (counts(report), report["caught"]) == ({"/v": (0, 2)}, 1)
    assert (report["missing"], report["unlabelled"]) == (["b.txt"], 1)


def test_labels_find_their_records_by_path_then_by_name(treadle):
    for folder in "xy":
        write(f"{folder}/a.txt", [])
    lines = [{"file": "x/a.txt", "data": 1}, {"file": "y/a.txt", "data": 2}, {"file": "x/moved.txt", "data": 3}]
    write("r.jsonl", [*lines, {"file": "b.txt", "pages": "1", "data": 4}, {"file": "b.txt", "pages": "2", "data": 5}])
    labels = [
        {"file": "a.txt", "data": 2},
        {"file": "moved.txt", "data": 3},
        {"file": "../b.txt", "pages": 2, "data": 5},
    ]
    write("y/l.jsonl", labels)
    assert counts(scores(treadle, "y/l.jsonl")) == {"": (3, 3)}
    write("z/l.jsonl", labels[:1])
    assert treadle("eval r.jsonl --labels z/l.jsonl").refused("give its whole path")


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("l.jsonl", "", "has no labels"),
        ("l.jsonl", '{"file": "a.txt", "data": 1}\n{"file": "b.txt" "data": 1}', "line 2 of l.jsonl is not JSON"),
        ("l.jsonl", '\n\n{"file": "a.txt"}', "line 3 of l.jsonl is not an object"),
        ("l.jsonl", '{"file": "other.txt", "data": 1}', "none of the files"),
        ("l.csv", "name,total\na.txt,1", 'with "file" among them'),
        ("l.csv", "file,total\na.txt,1,50", "row 2 of l.csv has a value in a column with no name"),
        ("l.csv", "file,shop,total\na.txt,x,1\na.txt,y,2", "several rows"),
        ("l.csv", "file,total\na.txt,1\na.txt,2", "several rows"),
    ],
)
def test_bad_labels_are_refused_with_the_cause(job, name, text, cause):
    Path(name).write_text(text)
    assert job(f"eval r.jsonl --labels {name}").refused(cause)


@pytest.mark.parametrize("name", ["r.jsonl", "r.csv", "r.xlsx"])
def test_a_reviewed_record_is_scored_as_the_model_gave_it(treadle, name):
    treadle(f"extract a.txt b.txt --schema s.json -o {name} --overwrite", *[{"shop": "Receipt", "items": []}] * 2)
    with closing(ExtractOutput(Path(name))) as results:
        for shop in ("Receipt Z", "Receipt A"):
            results.correct(0, {"shop": shop})
    write("l.jsonl", [{"file": "a.txt", "data": {"shop": "Receipt A"}}, {"file": "b.txt", "data": {"shop": "Receipt"}}])
    assert counts(json.loads(treadle(f"eval {name} --labels l.jsonl --json").out)) == {"/shop": (1, 2)}


def test_a_table_may_have_its_header_in_capitals_and_dates_as_day_numbers(job):
    Path("l.csv").write_text("FILE,SHOP,Day\na.txt,Acme Ltd,45385\nb.txt,Müller,45385\n")
    assert counts(scores(job, "l.csv")) == {"/day": (1, 2), "/shop": (2, 2)}


def test_a_labelled_field_that_no_record_has_is_named(job):
    Path("l.csv").write_text("file,shop,remarks\na.txt,Acme Ltd,seen\n")
    assert "no record has a value for /remarks;" in job("eval r.jsonl --labels l.csv").err


def test_labels_with_no_pages_go_in_order_with_the_records_of_each(treadle):
    parts = [("a.txt", "1-2", "A"), ("b.txt", "1", "B"), ("b.txt", "2", "C"), ("c.txt", "1", "D"), ("c.txt", "2", "E")]
    write("r.jsonl", [{"file": file, "pages": pages, "data": {"shop": shop}} for file, pages, shop in parts])
    write("l.jsonl", [{"file": file, "data": {"shop": shop}} for file, _, shop in parts[:-1]])
    report = scores(treadle)
    assert counts(report) == {"/shop": (3, 4)} and report["missing"] == ["c.txt"]
    assert "a label needs its record's pages" in treadle("eval r.jsonl --labels l.jsonl").err


def test_a_corrected_copy_of_the_results_serves_as_examples_and_eval_says_that_they_flatter(treadle):
    Path("out").mkdir()
    treadle("extract a.txt --schema s.json -m any -o out/first.csv", {"shop": "A"})
    job = "extract a.txt b.txt --schema s.json -m any -o r.jsonl --examples out/first.csv"
    assert treadle(job, {"shop": "A"}, {"shop": "B"}).status == 0
    write("l.jsonl", [{"file": "b.txt", "data": {"shop": "B"}}])
    assert not treadle("eval r.jsonl --labels l.jsonl").err.count("--examples")
    assert "--examples, so the accuracy is too high: 1" in treadle("eval r.jsonl --labels out/first.csv").err
