"""Installed outside the checkout, from a wheel and from a git URL, the command reads the sample receipt."""

import json
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from treadle_engine.backends.cpu import runnable_isas

ROOT = Path(__file__).parents[1]
RECEIPT = {
    "shop": "Copper Kettle Stationers",
    "date": "2025-05-03",
    "items": [
        {"name": "Notebook", "price": 11.15},
        {"name": "Envelopes", "price": 9.49},
        {"name": "Stapler", "price": 17.25},
    ],
    "total": 37.89,
}


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_extracts_the_receipt(tmp_path, source, reader_folder):
    def run(*command):
        return subprocess.run(command, cwd=tmp_path, check=True, stdout=subprocess.PIPE, text=True).stdout

    venv.create(tmp_path / "env", with_pip=True)
    programs = tmp_path / "env" / "bin"
    if source == "wheel":
        run(sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", ROOT)
    package = next(tmp_path.glob("*.whl")) if source == "wheel" else f"git+{ROOT.as_uri()}"
    run(programs / "pip", "install", "-q", "--no-deps", package)
    # Borrow this environment's dependencies. They come after the new environment's own packages.
    packages = next((tmp_path / "env").glob("lib/*/site-packages"))
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    where = run(programs / "python", "-c", "from treadle_engine import _native; print(_native.__file__)")
    assert where.startswith(str(packages))

    doctor = json.loads(run(programs / "treadle", "doctor", "--json"))
    assert (doctor["backend"], doctor["isa"]) == ("native", runnable_isas()[-1])
    for file in ("receipt.png", "receipt.json"):
        shutil.copy(ROOT / "examples" / file, tmp_path)
    line = run(programs / "treadle", "extract", "receipt.png", "--schema", "receipt.json", "--reader", reader_folder)
    record = json.loads(line)
    assert (record["file"], record["data"]) == ("receipt.png", RECEIPT) and "/total" in record["sources"]
