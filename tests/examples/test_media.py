"""The programs for invoices, a call and a video, and one receipt in every form, with real models."""

import json
import re
import subprocess
import sys

import numpy as np
import PIL.Image
import pillow_heif
import pytest

from tests.examples.test_receipt import ROOT, TRUTH

pytestmark = pytest.mark.slow


def python(folder, *words):
    done = subprocess.run([sys.executable, *words], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_invoices(tmp_path, reader_folder, monkeypatch):
    monkeypatch.setenv("TREADLE_READER", str(reader_folder))
    printed = python(tmp_path, ROOT / "examples/invoices.py").splitlines()
    *lines, total = (line for line in printed if not line.startswith("  check "))
    assert [line.split()[-1] for line in lines] == ["412.50", "96.00"] and total.split() == ["Total", "508.50"]
    assert "Larkfield Timber" in lines[0] and (tmp_path / "invoices.checkpoint").exists()


def test_a_call(tmp_path):
    small = "HuggingFaceTB/SmolVLM-500M-Instruct"
    ticket = json.loads(python(tmp_path, ROOT / "examples/call.py", ROOT / "examples/call.opus", small))
    assert (ticket["order_number"], ticket["wants"]) == (58, "refund")


def test_a_video(tmp_path):
    assert re.search("plan|build|launch", python(tmp_path, ROOT / "examples/video.py"), re.IGNORECASE)


def test_a_receipt_gives_the_same_values_in_every_form(tmp_path, reader_folder, monkeypatch):
    monkeypatch.setenv("TREADLE_READER", str(reader_folder))
    gray = PIL.Image.open(ROOT / "examples/receipt.png").convert("L")
    exif = PIL.Image.Exif()
    exif[0x0112] = 6
    ink = PIL.Image.new("LA", gray.size)
    ink.putalpha(gray.point(lambda value: 255 - value))
    (forms := tmp_path / "forms").mkdir()
    gray.rotate(90, expand=True).save(forms / "turned.jpg", exif=exif, quality=90)
    ink.save(forms / "transparent.png")
    PIL.Image.fromarray(np.asarray(gray).astype(np.uint16) * 257).save(forms / "deep.tiff")
    gray.convert("CMYK").save(forms / "cmyk.jpg", quality=90)
    pillow_heif.from_pillow(gray.convert("RGB")).save(forms / "phone.heic", quality=80)
    gray.save(forms / "misnamed.pdf", "PNG")
    gray.save(forms / "scan.pdf")
    (tmp_path / "s.json").write_text((ROOT / "examples/receipt.json").read_text(), "utf-8-sig", newline="\r\n")
    lines = python(tmp_path, "-m", "treadle", "extract", "forms", "--schema", "s.json").splitlines()
    assert [json.loads(line)["data"] for line in lines] == [TRUTH] * 7
