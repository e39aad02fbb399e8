"""The README's first command and first program, and examples/receipt.py, with the default model."""

import json
import random
import re
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.receipts import invent

ROOT = Path(__file__).parents[2]
README = (ROOT / "README.md").read_text()


def as_printed(receipt):
    items = [item | {"name": item["name"].upper()} for item in receipt["items"]]
    return receipt | {"shop": receipt["shop"].upper(), "items": items}


TRUTH = invent(random.Random(0))  # what benchmarks/receipts.py drew in examples/receipt.png
SCAN_TRUTH = as_printed(invent(random.Random(1)))  # and in examples/receipt.jpg


@pytest.fixture(autouse=True)
def reader(reader_folder, monkeypatch):
    monkeypatch.setenv("TREADLE_READER", str(reader_folder))


def python(*words):
    done = subprocess.run([sys.executable, *words], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.slow
def test_the_readmes_command():
    words = re.search(r"\.venv/bin/(treadle extract .*)", README)[1].split()
    line = json.loads(python("-m", *words))
    assert (line["file"], line["data"]) == ("examples/receipt.jpg", SCAN_TRUTH)
    assert [source["text"] for source in line["sources"]["/date"]] == ["02/08/24"]
    assert line["review"]["/date"] == "02/08/24 may be 2 August or 8 February"
    assert "/total" in line["sources"] or "/total" in line["review"]  # a speck makes its point look like a colon
    assert {"/shop", *(f"/items/{row}/price" for row in range(4))} <= line["sources"].keys()


@pytest.mark.slow
def test_the_readmes_program():
    printed = python("-c", re.search(r"```python\n(.*?)```", README, re.DOTALL)[1])
    assert printed.splitlines()[0] == f"{SCAN_TRUTH['date']} {SCAN_TRUTH['total']}"


@pytest.mark.slow
def test_the_example_program():
    title, *lines = python("examples/receipt.py").splitlines()
    assert title == f"{SCAN_TRUTH['shop']}, {SCAN_TRUTH['date']}"
    expected = [*((item["name"], item["price"]) for item in SCAN_TRUTH["items"]), ("Total", SCAN_TRUTH["total"])]
    assert [row.rsplit(maxsplit=1) for row in lines[:5]] == [[name, f"{price:.2f}"] for name, price in expected]
    assert lines[5].startswith("The date is printed as '02/08/24' on page 1") and lines[6].startswith("Check /date")
