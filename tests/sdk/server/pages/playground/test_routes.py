"""The playground's routes, with no browser."""

import base64
import io
from pathlib import Path

import numpy as np
import PIL.Image
import pytest

from tests.multimodal.samples import distance, photo, saved
from tests.sdk.server.pages.playground.pages import BILL, KEY, zipped


def picture_of(served, data, page=1, attachment=None, **fields):
    part = {"type": "file", "file": {"filename": "scan", "file_data": base64.b64encode(data).decode(), **fields}}
    body = {"model": "m", "part": part, "page": page, "attachment": attachment}
    return served.http.post("/playground/page", json=body, auth=("", KEY))


def test_the_page_allows_nothing_but_itself(served):
    assert served.http.get("/").status_code == 401
    assert all(served.http.post(f"/playground/{route}", json={}).status_code == 401 for route in ("run", "page"))
    page = served.http.get("/", auth=("", KEY))
    policy = page.headers["content-security-policy"]
    assert "default-src 'none'" in policy and "unsafe" not in policy and KEY not in page.text


@pytest.fixture(autouse=True)
def no_reader(monkeypatch):
    monkeypatch.setenv("TREADLE_READER", "none")


def test_a_page_that_browsers_cannot_draw_comes_as_a_jpeg(served):
    for data, page, size in ((BILL, 2, (1129, 1600)), (saved(photo(64, 48), "TIFF"), 1, (64, 48))):
        image = PIL.Image.open(io.BytesIO(picture_of(served, data, page).content))
        assert image.format == "JPEG" and image.size == pytest.approx(size, abs=1)


def test_a_sideways_scan_comes_upright(served, reader_folder, monkeypatch):
    monkeypatch.setenv("TREADLE_READER", str(reader_folder))
    upright = PIL.Image.open(Path(__file__).parents[5] / "examples/receipt.png").convert("RGB")
    shown = PIL.Image.open(io.BytesIO(picture_of(served, saved(upright.rotate(90, expand=True))).content))
    assert shown.size == upright.size and distance(np.asarray(shown), upright) < 3


def test_a_page_of_an_attachment(served):
    inner = zipped({"a.png": saved(photo(30, 20)), "in/b.png": saved(photo(40, 20))})
    picture = picture_of(served, zipped({"bill.pdf": BILL, "inner.zip": inner}), attachment="inner.zip/in/b.png")
    assert PIL.Image.open(io.BytesIO(picture.content)).size == (40, 20)


@pytest.mark.parametrize(("data", "page"), [(BILL, 3), (BILL, 0), (b"words", 1), (b"%PDF-1.4 torn", 1), (b"", 1)])
def test_a_page_that_is_not_there_is_refused(served, data, page):
    assert picture_of(served, data, page).status_code == 400


def test_no_file_on_the_server_is_drawn(served, tmp_path):
    (path := tmp_path / "private.pdf").write_bytes(BILL)
    assert picture_of(served, b"", file_data=None, file_url=str(path)).status_code in (400, 403)
