"""The README's first command and examples/receipt.py, with the default model."""

import json
import random
import subprocess
import sys
from pathlib import Path

from benchmarks.receipts import invent

ROOT = Path(__file__).parents[2]
TRUTH = invent(random.Random(0))  # what benchmarks/receipts.py drew in examples/receipt.png


def python(*words):
    done = subprocess.run([sys.executable, *words], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_command():
    line = python("-m", "treadle", "extract", "examples/receipt.png", "--schema", "examples/receipt.json")
    assert json.loads(line) == {"file": "examples/receipt.png", "data": TRUTH}


def test_the_program():
    title, *lines, doubt = python("examples/receipt.py").splitlines()
    assert title == f"{TRUTH['shop']}, {TRUTH['date']}"
    expected = [*([item["name"], f"{item['price']:.2f}"] for item in TRUTH["items"]), ["Total", str(TRUTH["total"])]]
    assert [line.split() for line in lines] == expected
    assert doubt.startswith("Least certain: /")
