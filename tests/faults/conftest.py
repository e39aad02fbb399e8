import copy
import shutil
import time
from types import SimpleNamespace

import huggingface_hub
import pytest
from huggingface_hub import constants, file_download
from huggingface_hub.utils import _http

from tests.engine.weights.gguf.test_gguf import SIZES, write
from tests.faults.hub import NAME, running_hub
from tests.sdk.server.serving import serve_command
from tests.tiny import tiny_checkpoint
from tests.tiny_media import built


@pytest.fixture(scope="session")
def seer(tmp_path_factory):
    """A tiny vision model with a token for each byte."""
    return built("idefics3", tmp_path_factory.getbasetemp())[0]


@pytest.fixture(scope="module")
def server(seer, tmp_path_factory):
    """Its KV cache holds about 1,000 tokens."""
    flags = ["--kv-cache-size", "1200KiB", "--encoder-cache-size", "256KiB", "--dtype", "float32"]
    with serve_command(seer, *flags, "--data-folder", tmp_path_factory.mktemp("data")) as (served, process):
        served.model, served.process = str(seer), process
        yield served


@pytest.fixture
def empty_hub(tmp_path, monkeypatch):
    """A hub on loopback that has yet to publish anything, and caches of the test's own."""
    with running_hub() as hub:
        # The variables are for the command; the client that this process has imported has read them already.
        for variable, value in {
            "HF_ENDPOINT": hub.url,
            "HF_HOME": tmp_path,
            "TREADLE_CACHE": tmp_path / "ours",
        }.items():
            monkeypatch.setenv(variable, str(value))
        for variable in ("HF_HUB_CACHE", "HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY", "HF_TOKEN"):
            monkeypatch.delenv(variable, raising=False)
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        for retrying in (file_download, _http):
            monkeypatch.setattr(retrying, "time", SimpleNamespace(**vars(time) | {"sleep": lambda _: None}))
        assert huggingface_hub.hf_hub_url(NAME, "a").startswith(hub.url) and huggingface_hub.HfApi().endpoint == hub.url
        yield hub


@pytest.fixture(scope="session")
def ggufs(tmp_path_factory):
    """As such repositories are laid out. `whole.gguf`, beside the folder, is the Q8_0 model in one piece."""
    root = tmp_path_factory.mktemp("ggufs")
    (folder := root / "tiny-GGUF").joinpath("Q8_0").mkdir(parents=True)
    model = tiny_checkpoint(root / "source", **SIZES)
    write(folder / "Q8_0/tiny-Q8_0.gguf", copy.deepcopy(model), "llama", lambda name: "Q8_0", split_max_tensors=8)
    write(root / "whole.gguf", copy.deepcopy(model), "llama", lambda name: "Q8_0")
    write(folder / "tiny-Q4_K_M.gguf", model, "llama", lambda name: "Q4_K")
    shutil.copy(root / "source/config.json", folder)
    for name in ("mmproj-tiny-Q4_K_M.gguf", "tiny-IQ1_S.gguf", "imatrix.gguf"):
        (folder / name).write_text(name)
    return folder
