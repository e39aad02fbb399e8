"""`extract -o`: resuming, and what survives a crash."""

import csv
import fcntl
import json
import shutil
from pathlib import Path

import pytest

from treadle import ServerError
from treadle.cli.layouts import UNCHECKED

JOB = "extract --schema s.json -m any -o out.jsonl"
OUT, JOURNAL = Path("out.jsonl"), Path("out.jsonl.resume")
A, B, C = ({"shop": name, "items": [{"name": "é\n"}, {"name": name}]} for name in "ABC")


@pytest.fixture(autouse=True)
def schema_with_a_line_break(treadle):
    """A copied value never ends in one, but a choice can, and its CSV row then takes two lines."""
    items = {"type": "array", "items": {"type": "object", "properties": {"name": {"enum": ["é\n", *"ABC"]}}}}
    schema = {"type": "object", "properties": {"shop": {"type": "string"}, "items": items}, "required": ["shop"]}
    Path("s.json").write_text(json.dumps(schema))


def written():
    return [(row["file"], row.get("data")) for row in map(json.loads, OUT.read_text().splitlines())]


def test_a_second_run_does_only_failed_changed_and_new_files(treadle):
    first = treadle(f"{JOB} a.txt b.txt c.txt", A, ServerError("a step failed"), C)
    assert (first.status, first.out) == (1, "")
    assert written() == [("a.txt", A), ("b.txt", None), ("c.txt", C)]
    Path("c.txt").write_text("Another receipt")
    second = treadle(f"{JOB} a.txt b.txt c.txt p.png", B, A, C)
    assert second.status == 0 and "1 already" in second.err
    assert written() == [("a.txt", A), ("b.txt", B), ("c.txt", A), ("p.png", C)]
    third = treadle(f"{JOB} a.txt b.txt c.txt p.png")
    assert (third.status, third.loads, len(written())) == (0, [], 4)


def test_a_file_has_one_row_however_it_is_spelt(treadle, monkeypatch):
    assert treadle(f"{JOB} a.txt ./a.txt", A).status == 0
    assert treadle(f"{JOB} {Path('a.txt').resolve()} out.jsonl out.jsonl.resume").status == 0
    Path("below").mkdir()
    with monkeypatch.context() as moved:
        moved.chdir("below")
        assert treadle("extract --schema ../s.json -m any -o ../out.jsonl ../a.txt").status == 0
    assert written() == [("a.txt", A)]


def test_rows_stay_when_their_files_are_left_out_or_gone(treadle):
    treadle(f"{JOB} a.txt b.txt", A, B)
    Path("b.txt").unlink()
    assert treadle(f"{JOB} b.txt c.txt", C).status == 1
    assert written() == [("a.txt", A), ("b.txt", B), ("c.txt", C)]


@pytest.mark.parametrize("rows", ["", "--rows /items"])
def test_a_crash_at_any_point_loses_and_doubles_nothing(treadle, rows):
    """The journal is written before the output, and either may be torn."""
    job = f"{JOB} {rows} a.txt b.txt c.txt"
    treadle(job, A, B, C)
    journal, output = JOURNAL.read_bytes(), OUT.read_bytes()
    header = journal.index(b"\n") + 1
    ends = [index + 1 for index, byte in enumerate(journal) if byte == ord("\n")]
    crashes = [(cut, 0) for cut in (*range(0, len(journal), 37), header - 1, *ends)]
    crashes += [(len(journal), cut) for cut in range(3, len(output), 7)]
    for journal_bytes, output_bytes in crashes:
        JOURNAL.write_bytes(journal[:journal_bytes])
        OUT.write_bytes(output[:output_bytes])
        done = max(journal[:journal_bytes].count(b"\n") - 1, 0)
        ran = treadle(job, *[A, B, C][done:])
        assert ran.status == 0, ran.err
        assert (OUT.read_bytes(), JOURNAL.read_bytes()) == (output, journal)


def test_ctrl_c_keeps_what_was_done(treadle):
    ran = treadle(f"{JOB} a.txt p.png", A, KeyboardInterrupt())
    assert (ran.status, ran.err, written()) == (130, "", [("a.txt", A)])
    assert treadle(f"{JOB} a.txt p.png", B).status == 0
    assert written() == [("a.txt", A), ("p.png", B)]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("--schema other.json", "different schema"),
        ("--prompt Read.", "different prompt"),
        ("-m other", "different model"),
        ("--confidence", "different --confidence"),
        ("--locale de-DE", "different --locale"),
        ("--encoding cp1252", "different --encoding"),
        ("--examples labels.jsonl", "different --examples"),
    ],
)
def test_a_changed_job_needs_overwrite(treadle, change, cause):
    Path("other.json").write_text('{"type": "object"}')
    Path("labels.jsonl").write_text(json.dumps({"file": "c.txt", "data": C}))
    treadle(f"{JOB} a.txt", A)
    assert treadle(f"{JOB} b.txt {change}").refused(cause)
    assert written() == [("a.txt", A)]
    assert treadle(f"{JOB} b.txt {change} --overwrite", B).status == 0
    assert treadle(f"{JOB} b.txt {change}").status == 0
    assert written() == [("b.txt", B)]


def test_a_reformatted_schema_is_the_same_job(treadle):
    treadle(f"{JOB} a.txt", A)
    Path("s.json").write_text(json.dumps(json.loads(Path("s.json").read_text()), indent=4))
    assert treadle(f"{JOB} a.txt").status == 0


def test_deleting_the_output_starts_again(treadle):
    treadle(f"{JOB} a.txt", A)
    OUT.unlink()
    assert treadle(f"{JOB} a.txt --prompt Read.", B).status == 0
    assert written() == [("a.txt", B)]


@pytest.mark.parametrize(
    ("file", "old", "new", "cause"),
    [
        (OUT, '"A"', '"Corrected"', "was edited"),
        (JOURNAL, '"version": 1', '"version": 2', "another version"),
        (JOURNAL, '"key"', "", "damaged"),
    ],
)
def test_what_cannot_be_resumed_is_left_as_it_is(treadle, file, old, new, cause):
    treadle(f"{JOB} a.txt", A)
    file.write_text(file.read_text().replace(old, new))
    before = OUT.read_bytes(), JOURNAL.read_bytes()
    assert treadle(f"{JOB} b.txt").refused(cause)
    assert (OUT.read_bytes(), JOURNAL.read_bytes()) == before


def test_a_file_that_is_not_ours_is_left_as_it_is(treadle):
    shutil.copy("a.txt", OUT)
    assert treadle(f"{JOB} b.txt").refused("--overwrite")
    assert OUT.read_text() == "Receipt A" and not JOURNAL.exists()


def test_overwrite_waits_until_the_model_has_loaded(treadle):
    treadle(f"{JOB} a.txt", A)
    assert treadle(f"{JOB} a.txt --overwrite --api-key with-no-server").status == 2
    assert treadle(f"{JOB} a.txt").status == 0
    assert written() == [("a.txt", A)]


def test_two_runs_cannot_share_an_output(treadle):
    treadle(f"{JOB} a.txt", A)
    with JOURNAL.open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert treadle(f"{JOB} b.txt --overwrite").refused("another run")


def test_a_journal_of_version_1_resumes(treadle):
    """Stored formats are promised: this text must stay readable."""
    Path("s.json").write_text('{"type": "integer"}')
    Path("a.txt").write_text("Receipt a")
    Path("b.txt").write_text("Receipt 2")
    JOURNAL.write_text(
        '{"format": "treadle-extract", "version": 1, "settings": '
        '{"schema": "644595857f568d17df101cbd4b9a79a42bea5c26040187875146355cfdd4eda7", '
        '"prompt": null, "model": "any", "revision": null, "quantization": null, "--rows": null, '
        '"--confidence": false}}\n'
        '{"key": "a.txt", "sha256": "dd28988713ff4a1d2e32c4f1d996edd417fce199be4035d845b7727b3a6dc4a5", '
        '"result": {"file": "a.txt", "data": 1}}\n'
    )
    OUT.touch()
    assert treadle(f"{JOB} a.txt b.txt", 2).status == 0
    assert written() == [("a.txt", 1), ("b.txt", 2)]


@pytest.mark.parametrize("output", ["out.csv", "out.jsonl"])
def test_what_the_release_wrote_resumes_whole(treadle, shared, output):
    if not (stored := shared / "stored/01e9f75").is_dir():
        pytest.skip("the release's outputs are not present in ../shared/stored")
    for name in ("a.txt", "b.txt", "schema.json", output, f"{output}.resume"):
        shutil.copyfile(stored / name, name)
    Path("c.txt").write_text("Corner Shop\nTotal 3.25")
    model = "-m HuggingFaceTB/SmolLM2-135M-Instruct --quantization int8"
    job = f"extract a.txt b.txt --schema schema.json {model} -o {output}"
    ran = treadle(job)
    assert (ran.status, ran.loads) == (0, []) and "2 already" in ran.err
    ran = treadle(job.replace("b.txt", "b.txt c.txt"), {"shop": "Corner Shop", "total": "3.25"})
    assert ran.status == 0 and "1 done, 0 failed, 2 already" in ran.err
    if output == "out.jsonl":
        assert OUT.read_bytes().startswith((stored / output).read_bytes())
        assert written()[2:] == [("c.txt", {"shop": "Corner Shop", "total": 3.25})]
    else:
        assert list(csv.reader(Path(output).read_text().splitlines())) == [
            ["file", "shop", "total", "error", "review", "notices"],
            ["a.txt", "Mill Bakery", "4.5", "", "", UNCHECKED],
            ["b.txt", "Harbour Books", "12.0", "", "", UNCHECKED],
            ["c.txt", "Corner Shop", "3.25", "", "", ""],
        ]
