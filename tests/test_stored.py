"""What the first release stored opens whole."""

import csv
import json
import shutil
import time
from pathlib import Path

import pytest

from tests.sdk.server.serving import serving
from treadle import LLM
from treadle.cli import main, models
from treadle.cli.output.layouts import UNCHECKED
from treadle.testing import Scripted

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture
def expected(shared, tmp_path, monkeypatch):
    """Works in a copy of the stored folder, and gives its answers and ids."""
    if not (stored := shared / "stored/01e9f75").is_dir():
        pytest.skip("the release's files are not present in ../shared/stored")
    copy = shutil.copytree(stored, tmp_path / "stored")
    for path in (copy, *copy.rglob("*")):
        path.chmod(0o755 if path.is_dir() else 0o644)
    monkeypatch.chdir(copy)
    return json.loads(Path("expected.json").read_text())


def is_private(name):
    return not Path(name).stat().st_mode & 0o077


def test_the_checkpoint_is_replayed(expected):
    before = Path("map.ckpt").read_bytes()
    with LLM(MODEL, quantization="int8") as llm:
        replies = llm.map(["Invent a name.", "Invent a town."], temperature=1.5, max_tokens=10, checkpoint="map.ckpt")
        assert [reply.text for reply in replies] == expected["map"]
    assert Path("map.ckpt").read_bytes() == before and is_private("map.ckpt")


@pytest.mark.parametrize("output", ["out.csv", "out.jsonl"])
def test_the_extraction_resumes(expected, output, monkeypatch, capsys):
    before, model = Path(output).read_bytes(), Scripted([{"shop": "Corner Shop", "total": "3.25"}])
    monkeypatch.setattr(models, "open_core", lambda name, **options: model)
    job = f"extract --schema schema.json -m {MODEL} --quantization int8 -o {output} a.txt b.txt".split()
    assert main(job) == 0 and not model.requests and "2 already" in capsys.readouterr().err
    Path("c.txt").write_text("Corner Shop\nTotal 3.25")
    assert main([*job, "c.txt"]) == 0 and "1 done, 0 failed, 2 already" in capsys.readouterr().err
    assert is_private(f"{output}.resume")
    after = Path(output).read_bytes()
    if output == "out.jsonl":
        assert after.startswith(before)
        assert json.loads(after.removeprefix(before))["data"] == {"shop": "Corner Shop", "total": 3.25}
    else:
        assert list(csv.reader(after.decode().splitlines())) == [
            ["file", "shop", "total", "error", "review", "notices"],
            ["a.txt", "Mill Bakery", "4.5", "", "", UNCHECKED],
            ["b.txt", "Harbour Books", "12.0", "", "", UNCHECKED],
            ["c.txt", "Corner Shop", "3.25", "", "", ""],
        ]


def test_the_server_has_the_upload_and_the_response(expected, monkeypatch):
    clock = time.time
    offset = clock() - 1_798_761_600  # the start of 2027, before the response expires
    monkeypatch.setattr(time, "time", lambda: clock() - offset)
    with serving(["The Nile."], data_folder=Path("server").resolve()) as served:
        (upload,) = served.client.files.list()
        assert upload.id == expected["file"]
        assert len(served.client.files.content(upload.id).content) == upload.bytes > 0
        assert served.client.responses.retrieve(expected["response"]).output_text == expected["response_text"]
        served.client.responses.create(model="m", input="Another.", previous_response_id=expected["response"])
        assert served.core.requests[0].messages[-2]["content"] == expected["response_text"]
