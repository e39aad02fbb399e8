"""docs/tutorial.md prints what it says, with the default model."""

import csv
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/tutorial.md").read_text()


@pytest.mark.slow
def test_the_tutorial(reader_folder, tmp_path, monkeypatch):
    def python(*words):
        return subprocess.check_output([sys.executable, *words], cwd=tmp_path, text=True)

    monkeypatch.setenv("TREADLE_READER", str(reader_folder))
    schema, program = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
    (tmp_path / "bills.py").write_text(schema)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    assert python("-c", program) == re.search(r"```text\n(.*?)```", PAGE, re.DOTALL)[1]

    read, extract = re.findall(r"^treadle (?:read|extract) .*", PAGE, re.MULTILINE)
    assert "northgate" in python("-m", *read.split()).lower()
    python("-m", *extract.split())
    with (tmp_path / "invoices.csv").open(encoding="utf-8-sig", newline="") as file:
        first, second = csv.DictReader(file)
    assert "needs approval" in first["review"] and "northgate" in second["seller"].lower()
