"""`extract -o`: resuming, and what survives a crash."""

import fcntl
import itertools
import json
import shutil
from pathlib import Path

import pytest

from treadle import ServerError
from treadle.cli.output.files import OutputFile
from treadle.cli.output.job import JobJournal
from treadle.cli.output.results import ExtractOutput

JOB = "extract --schema s.json -m any -o out.jsonl"
OUT, JOURNAL, PENDING = Path("out.jsonl"), Path("out.jsonl.resume"), Path(".out.jsonl.pending")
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


@pytest.mark.parametrize("output", ["out.jsonl", "out.csv", "out.xlsx"])
@pytest.mark.parametrize("syncs", [0, 1, 2])
def test_ctrl_c_while_the_journal_is_synced_leaves_a_job_that_resumes(treadle, monkeypatch, output, syncs):
    def sync(file):
        if next(calls) == syncs + output.endswith("xlsx"):  # a workbook's digest comes first
            raise KeyboardInterrupt

    job, calls = f"extract --schema s.json -m any -o {output} a.txt b.txt c.txt", itertools.count()
    with monkeypatch.context() as patched:
        patched.setattr("treadle.bulk.journal.sync", sync)
        assert treadle(job, A, A, A).status == 130
    assert treadle(job, A, A, A).status == 0
    assert [(record["file"], record["data"]) for record in ExtractOutput(Path(output)).records] == [
        (name, A) for name in ("a.txt", "b.txt", "c.txt")
    ]


@pytest.mark.parametrize("rows", ["", "--rows /items"])
def test_a_crash_at_any_point_loses_and_doubles_nothing(treadle, rows):
    """The journal is written before the output, and either may be torn."""
    job = f"extract --schema s.json -m any -o out {rows} a.txt b.txt c.txt"
    out, resume, pending = Path("out"), Path("out.resume"), Path(".out.pending")
    treadle(job, A, B, C)
    journal, output = resume.read_bytes(), out.read_bytes()
    header = journal.index(b"\n") + 1
    ends = [index + 1 for index, byte in enumerate(journal) if byte == ord("\n")]
    starts = [output.index(b"%c.txt" % name if rows else b'{"file": "%c.txt"' % name) for name in b"abc"]
    cuts = (*range(0, len(journal), 37), header - 1, *ends)
    crashes = [(cut, starts[max(journal[:cut].count(b"\n") - 2, 0)] if cut >= header else 0) for cut in cuts]
    crashes += [(len(journal), cut) for cut in range(starts[-1], len(output), 7)]
    for journal_bytes, output_bytes in crashes:
        pending.touch()
        resume.write_bytes(journal[:journal_bytes])
        out.write_bytes(output[:output_bytes])
        done = max(journal[:journal_bytes].count(b"\n") - 1, 0)
        ran = treadle(job, *[A, B, C][done:])
        assert ran.status == 0, ran.err
        assert (out.read_bytes(), resume.read_bytes()) == (output, journal)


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
        ("--thinking on", "different --thinking"),
        ("--thinking 64", "different --thinking"),
        ("--detail low", "different --detail"),
        ("--media-tokens 640", "different --media-tokens"),
        ("--max-tokens 500", "different --max-tokens"),
        ("--max-context 4096", "different --max-context"),
        ("--dtype float16", "different --dtype"),
        ("--kv-dtype int8", "different --kv-dtype"),
        ("--chat-template other.json", "different --chat-template"),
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


def test_another_server_is_another_job(treadle):
    treadle(f"{JOB} a.txt", A)
    assert treadle(f"{JOB} a.txt --base-url http://server.invalid").refused("different --base-url")


def test_a_changed_example_document_is_another_job(treadle):
    Path("labels.jsonl").write_text(json.dumps({"file": "c.txt", "data": C}))
    assert treadle(f"{JOB} a.txt --examples labels.jsonl", A).status == 0
    Path("c.txt").write_text("Another receipt C")
    assert treadle(f"{JOB} a.txt --examples labels.jsonl").refused("different --examples")


def test_a_model_folder_that_was_saved_again_is_another_job(treadle):
    Path("tuned").mkdir()
    Path("tuned/model.safetensors").write_bytes(b"first")
    assert treadle(f"{JOB} a.txt -m tuned", A).status == 0
    assert treadle(f"{JOB} a.txt -m tuned").status == 0
    Path("tuned/model.safetensors").write_bytes(b"second")
    assert treadle(f"{JOB} a.txt -m tuned").refused("different copy of the model")


def test_a_reformatted_schema_is_the_same_job(treadle):
    treadle(f"{JOB} a.txt", A)
    Path("s.json").write_text(json.dumps(json.loads(Path("s.json").read_text()), indent=4))
    assert treadle(f"{JOB} a.txt").status == 0


def test_another_default_reader_is_another_job(treadle, monkeypatch):
    treadle(f"{JOB} a.txt", A)
    monkeypatch.delenv("TREADLE_READER")
    assert treadle(f"{JOB} a.txt").refused("different $TREADLE_READER")


def test_an_output_that_was_moved_away_is_written_again_from_its_journal(treadle):
    treadle(f"{JOB} a.txt b.txt", A, B)
    OUT.rename("sent.jsonl")
    journal = JOURNAL.read_bytes()
    assert treadle(f"{JOB} a.txt --prompt Read.").refused("different prompt")
    assert JOURNAL.read_bytes() == journal
    assert treadle(f"{JOB} c.txt", C).status == 0
    assert written() == [("a.txt", A), ("b.txt", B), ("c.txt", C)]


@pytest.mark.parametrize("content", ["My career", "My career\n"])
def test_another_file_under_the_journals_name_is_left_as_it_is(treadle, content):
    JOURNAL.write_text(content)
    assert treadle(f"{JOB} a.txt").refused("damaged")
    assert JOURNAL.read_text() == content


EDITS = {
    "the last row, saved with no final newline": lambda rows: b"".join(rows).replace(b"C", b"X").rstrip(),
    "the first row deleted": lambda rows: b"".join(rows[:-3] + rows[-2:]),
    "the last row deleted": lambda rows: b"".join(rows[:-1]),
    "the last row deleted, with the newline before it": lambda rows: b"".join(rows[:-1]).rstrip(),
    "a row added with no final newline": lambda rows: b"".join(rows) + b"checked",
    "every row deleted": lambda rows: b"",
    "every row deleted, with the header's newline": lambda rows: b"".join(rows[:-3]).rstrip(),
    "the end of the last row deleted": lambda rows: b"".join(rows)[: b"".join(rows).rindex(b"C") + 1],
    "a row doubled": lambda rows: b"".join(rows + rows[-1:]),
    "the rows sorted": lambda rows: b"".join(rows[:-3] + rows[:-4:-1]),
}


@pytest.mark.parametrize("output", [OUT, Path("out.csv")])
@pytest.mark.parametrize("edit", EDITS)
def test_a_rerun_undoes_no_edit(treadle, output, edit):
    job = f"extract --schema s.json -m any -o {output} a.txt b.txt c.txt"
    treadle(job, *({"shop": name} for name in "ABC"))
    output.write_bytes(edited := EDITS[edit](output.read_bytes().splitlines(keepends=True)))
    assert treadle(job).refused("was edited")
    assert output.read_bytes() == edited


@pytest.mark.parametrize("output", [OUT, Path("out.csv")])
def test_other_line_endings_are_no_edit(treadle, output):
    job = f"extract --schema s.json -m any -o {output} a.txt b.txt"
    treadle(job, A, B)
    whole = output.read_bytes()
    for saved in (b"\r\n".join(whole.splitlines()), whole + b"\n"):
        output.write_bytes(saved)
        assert treadle(job).status == 0
        assert output.read_bytes() == whole


def test_an_edit_made_during_the_run_stays(treadle, monkeypatch):
    write = OutputFile.write

    def write_and_edit(self, result, sha256):
        results = write(self, result, sha256)
        OUT.write_text(OUT.read_text().replace('"shop": "A"', '"shop": "Corrected"'))
        return results

    monkeypatch.setattr(OutputFile, "write", write_and_edit)
    ran = treadle(f"{JOB} a.txt b.txt", A, B)
    assert ran.status == 2 and "was edited" in ran.err
    assert written() == [("a.txt", A | {"shop": "Corrected"}), ("b.txt", B)]


def test_a_run_killed_between_the_journal_and_the_output_resumes(treadle, monkeypatch):
    append, left = JobJournal._append, {}

    def append_and_look(self, record):
        append(self, record)
        left.update({path: path.read_bytes() for path in Path().glob("*out.jsonl*")})

    with monkeypatch.context() as patch:
        patch.setattr(JobJournal, "_append", append_and_look)
        treadle(f"{JOB} a.txt b.txt", A, B)
    for path, content in left.items():
        path.write_bytes(content)
    assert written() == [("a.txt", A)]
    assert treadle(f"{JOB} a.txt b.txt").status == 0
    assert written() == [("a.txt", A), ("b.txt", B)] and not PENDING.exists()


@pytest.mark.parametrize(
    "command",
    [
        "extract a.txt --schema s.json -o out.xls",
        "extract a.txt --schema s.json --rows /items -o out.ODS",
        "extract a.txt --schema s.json -o out.tsv",
        "extract a.txt --schema s.json -o out.csv.gz",
        "transcribe a.wav -o out.docx",
        "batch a.txt -o out.csv",
    ],
)
def test_a_name_that_promises_another_format_is_refused(treadle, command):
    assert treadle(command).refused("is not supported; end its name in")
    assert not list(Path().glob("*out*"))


@pytest.mark.parametrize("flags", ["-o out.jsonl --rows /items", "-o out.json --rows /items", "-o out.json b.txt"])
def test_a_json_name_is_refused_for_what_json_readers_would_reject(treadle, flags):
    assert treadle(f"extract --schema s.json -m any {flags} a.txt").refused("end its name in")
    assert not list(Path().glob("*out*"))


def test_a_json_file_holds_one_result_unless_the_first_release_began_it(treadle):
    job, journal = "extract --schema s.json -m any -o out.json", Path("out.json.resume")
    treadle(f"{job} a.txt", A)
    assert treadle(f"{job} b.txt").refused("end its name in .jsonl")
    assert json.loads(Path("out.json").read_text())["data"] == A
    journal.write_text(journal.read_text().replace('"$TREADLE_READER": "none", ', ""))
    assert treadle(f"{job} b.txt", B).status == 0


def test_the_files_of_a_job_are_private_but_an_output_keeps_a_mode_that_it_was_given(treadle):
    def modes():
        return {path.name: path.stat().st_mode & 0o777 for path in Path().glob("*out.jsonl*")}

    treadle(f"{JOB} a.txt p.png", A, KeyboardInterrupt())
    assert modes() == {OUT.name: 0o600, JOURNAL.name: 0o600, ".out.jsonl.checkpoint": 0o600}
    OUT.chmod(0o644)
    JOURNAL.chmod(0o644)
    treadle(f"{JOB} a.txt")
    assert modes() == {OUT.name: 0o644, JOURNAL.name: 0o600}


@pytest.mark.parametrize(
    ("file", "old", "new", "cause"),
    [
        (OUT, '"A"', '"Corrected"', "was edited"),
        (JOURNAL, '"version": 2', '"version": 3', "another version"),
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


@pytest.mark.parametrize("output", ["", '{"file": "a.t', '{"file": "a.txt", "data": 1}\n'])
def test_a_journal_of_version_1_resumes(treadle, output):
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
    OUT.write_text(output)
    assert treadle(f"{JOB} a.txt b.txt", 2).status == 0
    assert written() == [("a.txt", 1), ("b.txt", 2)]
    assert treadle(f"{JOB} a.txt --max-tokens 500 --base-url http://server.invalid").status == 0
    assert treadle(f"{JOB} a.txt --detail low").refused("does not say whether its rows had this --detail")
