import io
import json
import os
from pathlib import Path

import pytest

from treadle import ContextLengthError, Image, SchemaError
from treadle.cli.commands.extract import records
from treadle.cores.default_models import EXTRACTION_MODEL, PICTURE_MODEL
from treadle.flags.arguments import parse
from treadle.flags.loading import load_options
from treadle.types.options import LoadOptions
from treadle_types.load_options import LOAD_OPTIONS

EXTRACT = "extract --schema s.json -m any"


def test_a_line_for_each_file_in_order(treadle):
    Path("a.txt").write_text("Sold by Zoë")
    ran = treadle(f"{EXTRACT} a.txt p.png --prompt Read. --detail low --max-tokens 50", {"shop": "Zoë"}, {"shop": "P"})
    assert ran.status == 0
    assert [row["file"] for row in ran.rows] == ["a.txt", "p.png"] and ran.data == [{"shop": "Zoë"}, {"shop": "P"}]
    assert list(ran.rows[0]) == ["file", "data", "sources", "review", "notices", "model"]
    (source,) = ran.rows[0]["sources"]["/shop"]
    assert (source["text"], source["file"]) == ("Zoë", "a.txt")
    assert (ran.rows[0]["review"], ran.rows[0]["notices"], ran.rows[0]["model"]) == ({}, [], "scripted")
    assert "could not be checked" in ran.rows[1]["review"][""]
    assert (ran.loads, ran.err) == ([("any", {})], "treadle: 2 done, 0 failed\ntreadle: 1 to review\n")
    text, picture = ran.model.requests
    assert "Sold by Zoë" in text.turns[-1].parts[-1]
    assert isinstance(picture.media[0], Image) and picture.media[0].detail == "low"
    assert "Read." in picture.turns[-1].parts[-1] and picture.sampling["max_tokens"] == 50


def test_each_bad_file_fails_alone(treadle):
    Path("empty.txt").touch()
    Path("cut.png").write_bytes(Path("p.png").read_bytes()[:20])
    Path("page.jpg").write_text("<html>Not found</html>")
    Path("binary.txt").write_bytes(bytes(range(256)))
    Path("folder").mkdir()
    bad = ["absent.png", "empty.txt", "cut.png", "page.jpg", "binary.txt", "folder", "a.txt"]
    ran = treadle(f"{EXTRACT} {' '.join(bad)} b.txt", ContextLengthError("too long"), {"shop": "B"})
    assert ran.status == 1
    assert [(row["file"], "error" in row) for row in ran.rows] == [*((name, True) for name in bad), ("b.txt", False)]
    *complaints, summary = ran.err.splitlines()
    assert all(name in line for name, line in zip(bad, complaints, strict=True))
    assert summary == "treadle: 1 done, 7 failed"


def test_no_model_is_loaded_for_files_that_cannot_be_read(treadle):
    ran = treadle("extract --schema s.json absent.png")
    assert (ran.status, ran.loads, ran.err.count("\n")) == (1, [], 1)


def test_an_invalid_or_cut_answer_is_an_error(treadle):
    assert "invalid" in treadle(f"{EXTRACT} a.txt", *[{"shop": ["A"]}] * 3).rows[0]["error"]
    assert "cut off" in treadle(f"{EXTRACT} a.txt --max-tokens 2", {"shop": "A"}).rows[0]["error"]


def test_a_pipe_is_read_once(treadle):
    reader, writer = os.pipe()
    os.write(writer, b"Piped receipt")
    os.close(writer)
    ran = treadle(f"{EXTRACT} /dev/fd/{reader}", {"shop": "A"})
    os.close(reader)
    assert "Piped receipt" in ran.model.requests[0].turns[-1].parts[-1]


def test_each_kind_of_file_has_its_default_model_in_int8(treadle):
    ran = treadle("extract --schema s.json --device cpu p.png a.txt", {"shop": "P"}, {"shop": "A"})
    options = {"device": "cpu", "quantization": "int8"}
    assert dict(ran.loads) == {PICTURE_MODEL: options, EXTRACTION_MODEL: options}
    ran = treadle("extract --schema s.json --quantization none p.png", {"shop": "P"})
    assert ran.loads == [(PICTURE_MODEL, {"quantization": None})]
    assert treadle("extract --schema s.json --device cuda a.txt", {"shop": "A"}).loads == [
        (EXTRACTION_MODEL, {"device": "cuda"})
    ]


def test_the_default_model_is_prefetched_and_files_share_their_instructions(treadle, monkeypatch):
    prefetched = []
    monkeypatch.setattr(records, "prefetch_packs", lambda *given: prefetched.append(given) or io.BytesIO())
    ran = treadle("extract --schema s.json --device cpu a.txt b.txt", {"shop": "A"}, {"shop": "B"}, sees=False)
    assert prefetched == ran.loads == [(EXTRACTION_MODEL, {"device": "cpu", "quantization": "int8"})]
    first, second = ran.model.requests
    assert first.turns[:-1] == second.turns[:-1] and len(first.turns) > 2


@pytest.mark.parametrize("command", ["extract f --schema s", "chat", "bench", "serve m"])
def test_every_keyword_of_llm_is_a_flag(command):
    values = {"quantization": "int4", "backend": "native", "dtype": "float32", "kv_dtype": "int8"}
    values |= {"speculation": "off", "placement": "ray"}
    keywords = set(LoadOptions.__annotations__) - {"media_policy"}
    if command.startswith("serve"):
        keywords -= {"base_url", "api_key"}  # its --api-key is the one that clients send
    words = command.split()
    for name in keywords:
        flag = "--chat-format" if name == "format" else "--" + name.replace("_", "-")
        words += [flag] if LOAD_OPTIONS[name].kind == "boolean" else [flag, values.get(name, "1")]
    assert set(load_options(parse(words))) == keywords
    assert load_options(parse(command.split())) == {}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_schema_saved_on_windows(treadle, encoding):
    Path("s.json").write_text(json.dumps({"const": "é"}, indent=1, ensure_ascii=False), encoding, newline="\r\n")
    assert treadle(f"{EXTRACT} a.txt", '"é"').data == ["é"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "not JSON"),
        (b'{"type": "object",}', "line 1"),
        (b'{"type": "object", "type": "array"}', "twice"),
        (b'{"description": "Caf\xe9"}', "UTF-8"),
        (b'{"shop": "string", "total": "number"}', "not a JSON Schema"),
        (b"[]", "not a JSON Schema"),
        (b'{"type": "text"}', "text"),
        (b'{"$ref": "#/$defs/absent"}', "absent"),
        (b"[" * 100_000, "nested"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_schema(treadle, content, cause):
    Path("s.json").write_bytes(content)
    assert treadle(f"{EXTRACT} a.txt").refused(cause)


def test_a_schema_that_cannot_be_compiled_stops_the_run(treadle):
    ran = treadle(f"{EXTRACT} a.txt b.txt", SchemaError("too slow"), SchemaError("too slow"))
    assert (ran.status, ran.out, ran.err) == (2, "", "treadle: too slow\n")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("", "give a command"),
        ("extract a.txt", "--schema"),
        ("extract a.txt --schema absent.json", "absent.json"),
        (f"{EXTRACT} a.txt --max-tokens 0", "--max-tokens"),
        (f"{EXTRACT} a.txt --quantization int3", "int3"),
        (f"{EXTRACT} a.txt --rows /shop", "array"),
        (f"{EXTRACT} a.txt -o nowhere/out.jsonl", "no folder"),
        (f"{EXTRACT} a.txt -o .", "not a regular file"),
        (f"{EXTRACT} a.txt -o a.txt --overwrite", "is an input"),
        ("chat Hello -a absent.png", "absent.png"),
        ("chat Hello --temperature nan", "temperature"),
        ("serve any --port 70000", "--port"),
        ("serve any --api-key=", "empty"),
        ("serve any --media-folder absent", "absent"),
    ],
)
def test_usage_errors(treadle, words, cause):
    assert treadle(words).refused(cause)


def test_a_decimal_is_written_with_all_its_digits(treadle, monkeypatch):
    Path("ledger.py").write_text(
        "import decimal, pydantic\nclass Entry(pydantic.BaseModel):\n    total: decimal.Decimal\n"
    )
    monkeypatch.syspath_prepend(Path.cwd())
    Path("a.txt").write_text("Total 12,345,678,901,234,567.89")
    job, answer = "extract a.txt --schema ledger:Entry -m any", {"total": "12,345,678,901,234,567.89"}
    assert treadle(job, answer).data == [{"total": "12345678901234567.89"}]
    assert treadle(f"{job} -o out.csv", answer).status == 0
    assert "a.txt,12345678901234567.89," in Path("out.csv").read_text()
