"""docs/tutorial.md prints what it says, with the default model."""

import json
import re
import subprocess
import sys
from datetime import datetime
from pathlib import Path

import pytest
from openpyxl import load_workbook

from tests.sdk.cli.commands.test_review import reviewing

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/tutorial.md").read_text()


@pytest.mark.slow
def test_the_tutorial(reader_folder, tmp_path, monkeypatch):
    def python(*words):
        return subprocess.check_output([sys.executable, *words], text=True)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TREADLE_READER", str(reader_folder))
    schema, program = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
    (tmp_path / "bills.py").write_text(schema)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    printed, table = re.findall(r"```text\n(.*?)```", PAGE, re.DOTALL)
    assert python("-c", program) == printed

    read, extract, review, measure = map(str.split, re.findall(r"^treadle (?!doctor).*", PAGE, re.MULTILINE))
    assert "northgate" in python("-m", *read).lower()
    python("-m", *extract)
    with reviewing(*review[2:], "--no-browser") as (_, http):
        for entry in http.get("job").json()["entries"]:
            record = http.get(f"records/{entry['index']}").json()
            data = json.loads(record["data"])
            if entry["name"].endswith(".docx"):
                assert "03/04/2025 may be" in record["review"]["/date"]
                data["date"] = "2025-03-04"
            http.put(f"records/{entry['index']}", json=data).raise_for_status()
    assert [row[1:4] for row in load_workbook("invoices.xlsx").active.values][1:] == [
        ("Feldmark Werkzeuge GmbH", datetime(2025, 2, 21), 85.6),
        ("Larkfield Timber", datetime(2025, 3, 14), 412.5),
        ("Northgate Printing", datetime(2025, 4, 2), 96),
        ("Osprey Print Works", datetime(2025, 3, 4), 122),
    ]
    assert python("-m", *measure).startswith(table)
