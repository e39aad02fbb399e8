import fcntl
import json
from pathlib import Path

import pytest

from treadle import ModelError, ServerError
from treadle.cli import main
from treadle.cli.commands import batch
from treadle.testing import Scripted

OUT = Path("out.jsonl")


def row(name, **body):
    body = {"model": "m", "messages": [{"role": "user", "content": name}], **body}
    return json.dumps({"custom_id": name, "method": "POST", "url": "/v1/chat/completions", "body": body})


def written():
    """Each line's custom_id, with its text or its error's code."""

    def outcome(line):
        return line["error"]["code"] if line["error"] else line["response"]["body"]["choices"][0]["message"]["content"]

    return [(line["custom_id"], outcome(line)) for line in map(json.loads, OUT.read_text().splitlines())]


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs the command on lines or bytes, with a scripted model named m. Gives its status and standard error."""
    monkeypatch.chdir(tmp_path)

    def run(lines, *script, flags=""):
        def catalog(names, options, settings):
            if missing := set(names) - {"m"}:
                raise ModelError(f"cannot find {missing.pop()}")
            return dict.fromkeys(names, model)

        model = Scripted(script)
        monkeypatch.setattr(batch, "catalog", catalog)
        Path("in.jsonl").write_bytes(lines if isinstance(lines, bytes) else "\n".join(lines).encode())
        status = main(f"batch in.jsonl -o {OUT} --concurrency 1 {flags}".split())
        return status, capsys.readouterr().err

    return run


def test_bad_rows_fail_alone(run):
    lines = [row("a"), "{broken", "", row("a"), row("b", n=0), row("c", model="absent"), row("d")]
    status, err = run(lines, "one", "two")
    assert written() == [
        ("a", "one"),
        (None, "invalid_json_line"),
        ("a", "duplicate_custom_id"),
        ("b", "invalid_request_error"),
        ("c", "model_not_found"),
        ("d", "two"),
    ]
    assert (status, "line 2: " in err, "cannot find absent" in err, "2 done, 4 failed" in err) == (1, True, True, True)
    before = written()
    assert (run(lines)[0], written()) == (1, before)


def test_it_goes_on_after_a_failure_a_torn_line_and_new_rows(run):
    lines = [row(name) for name in "abcd"]
    assert run(lines[:3], ServerError("a step failed"), "B", "C")[0] == 1
    OUT.write_bytes(OUT.read_bytes()[:-20])
    assert run(lines, "A", "C again", "D") == (0, "treadle: 3 done, 0 failed, 1 already in out.jsonl\n")
    assert written() == [("a", "A"), ("b", "B"), ("c", "C again"), ("d", "D")]
    assert sorted(path.name for path in Path().iterdir()) == ["in.jsonl", "out.jsonl"]


@pytest.mark.parametrize(
    ("lines", "flags"), [([row("a", seed=1)], ""), ([row("b")], ""), ([row("a")], "--quantization int8")]
)
def test_results_of_other_requests_are_kept_unless_overwritten(run, lines, flags):
    run([row("a")], "first")
    status, err = run(lines, flags=flags)
    assert (status, "--overwrite" in err, written()) == (2, True, [("a", "first")])
    assert (run(lines, "second", flags=f"{flags} --overwrite")[0], written()[0][1]) == (0, "second")


def test_one_model_for_every_row(run):
    lines = [row("a", model="gpt-4o")]
    status, err = run(lines)
    assert (status, "-m names a model" in err, OUT.exists()) == (2, True, False)
    assert (run(lines, "ok", flags="-m m")[0], written()) == (0, [("a", "ok")])


@pytest.mark.parametrize("content", ["My notes\n", '{"mine": 1}', row("a") + "\n"])
def test_a_file_that_is_not_its_own_is_left_alone(run, content):
    OUT.write_text(content)
    assert (run([row("a")])[0], OUT.read_text()) == (2, content)


def test_what_stops_it_from_starting(run):
    assert "no request in OpenAI's batch format; line 1" in run(["name,age", "Zoë,7"])[1]
    assert "is the input" in run([row("a")], flags="-o in.jsonl")[1]
    assert "end its name in .jsonl" in run([row("a"), row("b")], flags="-o out.json")[1]
    with OUT.open("w") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert run([row("a")]) == (2, "treadle: another run is writing out.jsonl\n")


ROWS = [row("a", max_tokens=5.0, n=1.0), row('b}]é"𝄞', temperature=0.5).replace("\\u00e9", "é")]
SAVED = {
    "CR": "\r".join(ROWS),
    "blank lines": "\r\n \r\n".join(["", *ROWS, ""]),
    "an array on one line": f"[{','.join(ROWS)}]",
    "an indented array": json.dumps([json.loads(line) for line in ROWS], indent=2, ensure_ascii=False),
    "indented objects": "\n".join(json.dumps(json.loads(line), indent=2) for line in ROWS),
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("form", SAVED)
def test_a_file_as_people_save_it_is_the_same_job(run, form, encoding):
    saved = SAVED[form].encode(encoding)
    assert (run(saved, "one", "two")[0], written()) == (0, [("a", "one"), ('b}]é"𝄞', "two")])
    assert "2 already" in run(ROWS)[1]


def test_an_arrays_bad_elements_fail_alone(run):
    assert run([f"[{row('a')}, 7, {row('a')},", '{"custom_id": oops},', f"{row('b')}, {{"], "one", "two")[0] == 1
    codes = [code for _, code in written()]
    assert codes == ["one", "invalid_json_line", "duplicate_custom_id", "invalid_json_line", "two", "invalid_json_line"]
