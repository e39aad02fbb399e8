"""The `reader` setting, and the default reader's download through the hub's real client."""

import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import huggingface_hub
import pytest
from huggingface_hub import constants, file_download

from tests.faults.hub import running_hub
from tests.multimodal.document.ppocr.test_ppocr import drawn
from treadle import ModelError, ServerError
from treadle.cli import main
from treadle.cores import open_core
from treadle.cores.reading import readers
from treadle.cores.reading.readers import DEFAULT_REPOSITORIES, FALLBACK_MODEL, LazyReader, open_reader
from treadle.cores.reading.vision.reader import VisionReader
from treadle.testing import Scripted

PAGE = drawn(["MILL 42"], (160, 80))[0]


@pytest.fixture
def unset(monkeypatch):
    monkeypatch.delenv("TREADLE_READER", raising=False)


def words(reader):
    return [word.text for word in reader.recognize(PAGE).words]


@pytest.mark.parametrize("given", [None, "auto"])
def test_the_variable_stands_in_for_the_default(given, unset, monkeypatch):
    assert open_reader(given, open_core).name == "auto"
    monkeypatch.setenv("TREADLE_READER", "someone/seer")
    assert open_reader(given, open_core).name == "someone/seer"
    assert open_reader("none", open_core) is None
    monkeypatch.setenv("TREADLE_READER", "none")
    assert open_reader(given, open_core) is None
    assert open_reader("someone/other", open_core).name == "someone/other"
    monkeypatch.setenv("TREADLE_READER", "/no/such/folder")
    with pytest.raises(ModelError, match="TREADLE_READER must be"):
        open_reader(given, open_core)


@pytest.mark.parametrize("name", ["", "atuo", "./models", "/no/such", "a/b/c", "~nobody-at-all/x", "x" * 5000, "a\0b"])
def test_what_cannot_be_a_reader_is_refused_at_once(name):
    with pytest.raises(ModelError, match="reader must be"):
        open_reader(name, open_core)


def test_a_folder_is_refused_by_what_it_lacks(tmp_path):
    (tmp_path / "det").mkdir()
    for file in ("inference.onnx", "inference.yml"):
        (tmp_path / "det" / file).touch()
    with pytest.raises(ModelError, match=r"model's rec/inference\.onnx, rec/inference\.yml nor"):
        open_reader(tmp_path, open_core)
    shutil.copytree(tmp_path / "det", tmp_path / "rec")
    load = open_reader(tmp_path, open_core)  # the files are not read yet
    with pytest.raises(ModelError, match=r"inference\.yml"):
        load()


def test_a_text_model_is_no_reader(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    with pytest.raises(ModelError, match="not a vision model"):
        open_reader(tmp_path, open_core)()


def test_a_ppocr_model_is_loaded_once_for_the_process(reader_folder):
    first = open_reader(reader_folder, open_core)
    reader = first()
    first.close()
    assert open_reader(str(reader_folder), open_core)() is reader
    assert words(reader) == ["MILL", "42"]


def test_threads_share_one_load_and_closing_closes_it():
    loaded, closed, barrier = [], [], threading.Barrier(4)

    def load():
        time.sleep(0.02)  # so that the other threads arrive meanwhile
        loaded.append(SimpleNamespace(close=lambda: closed.append(True)))
        return loaded[-1]

    lazy = LazyReader("auto", load)
    with ThreadPoolExecutor(4) as pool:
        got = list(pool.map(lambda _: (barrier.wait(), lazy())[1], range(4)))
    lazy.close()
    lazy.close()
    assert (got, closed) == (loaded * 4, [True])
    with pytest.raises(ServerError, match="closed"):
        lazy()


@pytest.fixture
def hub(reader_folder, unset, tmp_path, monkeypatch):
    """It has the two pinned commits, and the latest commit has nothing."""
    with running_hub() as hub:
        for (_, commit), part in zip(DEFAULT_REPOSITORIES, ("det", "rec"), strict=True):
            hub.revisions[commit] = {file.name: file.read_bytes() for file in (reader_folder / part).iterdir()}
        hub.latest = "0" * 40
        hub.revisions[hub.latest] = {}
        template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(file_download, "time", SimpleNamespace(**vars(time) | {"sleep": lambda _: None}))
        assert huggingface_hub.hf_hub_url("a/b", "c").startswith(hub.url)
        yield hub


@pytest.fixture
def fallbacks(monkeypatch):
    """The vision models that are asked for; a script stands in for them."""
    asked, model = [], Scripted("<doctag><text><loc_90><loc_200><loc_400><loc_360>MILL 42</text></doctag>")
    monkeypatch.setattr(
        readers, "_load_vision_model", lambda name, _: asked.append(name) or VisionReader(model, "doctags")
    )
    return asked


def test_a_pulled_reader_needs_no_network(hub, fallbacks, monkeypatch):
    assert main(["models", "pull", "reader"]) == 0
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert words(open_reader("auto", open_core)()) == ["MILL", "42"] and not fallbacks


def test_the_default_is_downloaded_when_first_needed_and_never_asked_for_again(hub, fallbacks):
    load = open_reader("auto", open_core)
    assert hub.asked == []
    assert words(load()) == ["MILL", "42"]
    assert set(hub.asked) == {
        f"/PaddlePaddle/PP-OCRv6_small_{part}_onnx/resolve/{commit}/inference.{suffix}"
        for part, commit in [
            ("det", "28fe5895c24fd108c19eb3e8479f4ab385fbfc62"),
            ("rec", "b8f84f0b80c529de40b4fbb3544b84fa7233a513"),
        ]
        for suffix in ("onnx", "yml")
    }
    hub.asked.clear()
    assert open_reader("auto", open_core)() is load()
    assert (hub.asked, fallbacks) == ([], [])


def test_a_damaged_copy_is_downloaded_again(hub, fallbacks, tmp_path):
    open_reader("auto", open_core)()
    next((tmp_path / "hub").glob("*det*/snapshots/*/inference.onnx")).write_bytes(b"damaged")
    assert words(open_reader("auto", open_core)()) == ["MILL", "42"]
    assert fallbacks == []


@pytest.mark.parametrize("fault", ["missing", "broken off"])
def test_without_the_default_a_vision_model_reads_and_a_notice_says_why(hub, fallbacks, fault):
    if fault == "missing":
        del hub.revisions[DEFAULT_REPOSITORIES[0][1]]["inference.onnx"]
    else:
        hub.broken = {"inference.onnx"}
    recognition = open_reader("auto", open_core)().recognize(PAGE)
    assert ([word.text for word in recognition.words], fallbacks) == (["MILL", "42"], [FALLBACK_MODEL])
    [notice] = recognition.notices
    assert FALLBACK_MODEL in notice and "PP-OCRv6_small_det_onnx" in notice


def test_without_either_the_error_names_both(hub, monkeypatch):
    def refuse(name, _):
        raise ModelError(f"no model {name}")

    monkeypatch.setattr(readers, "_load_vision_model", refuse)
    hub.revisions[DEFAULT_REPOSITORIES[0][1]].clear()
    with pytest.raises(ModelError, match=f"PP-OCRv6_small_det_onnx.*{FALLBACK_MODEL}"):
        open_reader("auto", open_core)()
