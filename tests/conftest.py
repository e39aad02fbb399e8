import fcntl
import gc
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

if not any(Path(device).exists() for device in ("/dev/nvidiactl", "/dev/kfd")):
    os.environ.setdefault("TRITON_INTERPRET", "1")  # Triton reads it when first imported
os.environ.setdefault("TREADLE_SELF_CHECK", "0")  # its own tests turn it on

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_unconfigure():
    gc.unfreeze()  # or native modules report the objects of `frozen_heap` as leaks


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Packed weights of test models stay out of the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TREADLE_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="module", autouse=True)
def frozen_heap():
    """Each load of a model runs a full collection, which would otherwise walk every library and test imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def shared():
    folder = Path(__file__).parents[2] / "shared"
    if not folder.is_dir():
        pytest.skip("outside test data is not present in ../shared")
    return folder


@pytest.fixture(scope="session")
def reader_folder():
    """A PP-OCR model's folder: the one that TREADLE_READER names, or else the copy for tests."""
    if (chosen := os.environ.get("TREADLE_READER")) and (Path(chosen) / "det").is_dir():
        return Path(chosen)
    script = Path(__file__).parents[2] / "shared/documents/reader.py"
    if not script.is_file():
        pytest.skip("no PP-OCR model: TREADLE_READER names none, and ../shared/documents/reader.py is not present")
    with (Path(tempfile.gettempdir()) / f"treadle-test-reader-{os.getuid()}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # every xdist worker gets here, and only one may write the folder
        return Path(subprocess.check_output([sys.executable, script], text=True).strip())


@pytest.fixture(scope="module", params=["chromium", "firefox"])
def browser(request):
    """Each of the browsers on PATH, headless, and with its own calls home turned off."""
    api = pytest.importorskip("playwright.sync_api")
    names = {"chromium": ("chromium", "chromium-browser"), "firefox": ("firefox-esr", "firefox")}[request.param]
    if not (path := next(filter(None, map(shutil.which, names)), None)):
        pytest.skip(f"there is no {request.param} on PATH")
    offline = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]
    options = {"args": offline} if request.param == "chromium" else {"channel": "moz-firefox"}
    with (
        api.sync_playwright() as playwright,
        getattr(playwright, request.param).launch(executable_path=path, **options) as started,
    ):
        yield started
