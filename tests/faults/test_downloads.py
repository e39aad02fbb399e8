"""A model's download that breaks off or is interrupted, through the hub's real client."""

import json
import os
import shutil
import signal
import subprocess
import sys
from dataclasses import replace

import huggingface_hub
import pytest
import torch
from huggingface_hub import constants

from tests.engine.weights.test_loading import logits
from tests.faults.hub import NAME
from tests.sdk.server.serving import PATIENCE, interruptible
from tests.tiny import SIZES, tiny_checkpoint
from treadle import ModelError
from treadle_engine import progress, pull_model
from treadle_engine.weights import hub as fetching
from treadle_engine.weights.checkpoint import Checkpoint


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharded")
    tiny_checkpoint(tmp_path_factory.mktemp("whole")).save_pretrained(folder, max_shard_size="600KB")
    return folder


@pytest.fixture
def hub(empty_hub, sharded):
    empty_hub.publish(sharded)
    empty_hub.shards = sorted(file.name for file in sharded.glob("*.safetensors"))
    return empty_hub


@pytest.mark.parametrize("file", ["generation_config.json", "the last shard"])
def test_a_broken_download_is_an_error_and_what_came_whole_is_kept(hub, sharded, file):
    hub.broken = {file if file.endswith(".json") else hub.shards[-1]}
    with pytest.raises(ModelError, match=NAME):
        logits(NAME)
    hub.broken = set()
    assert torch.equal(logits(NAME), logits(sharded))
    assert sorted(hub.sent) == sorted(file.name for file in sharded.iterdir())


def test_a_newer_revision_takes_over_only_once_it_is_whole(hub, tmp_path, monkeypatch, caplog):
    old = logits(NAME)
    tiny_checkpoint(tmp_path / "newer", num_hidden_layers=1)
    hub.publish(tmp_path / "newer")
    assert torch.equal(logits(NAME), old)  # it asks once a day
    monkeypatch.setattr(fetching, "RECHECK_SECONDS", 0)
    for file in ("config.json", "model.safetensors"):
        hub.broken = {file}
        caplog.clear()
        assert torch.equal(logits(NAME), old) and "already here" in caplog.text
    hub.broken = set()
    assert torch.equal(logits(NAME), logits(tmp_path / "newer"))


@pytest.mark.parametrize("outage", ["offline", "failing"])
def test_a_pulled_eagle_head_in_a_pickle_is_found_without_the_hub(empty_hub, tmp_path, monkeypatch, outage):
    (folder := tmp_path / "head").mkdir()
    (folder / "config.json").write_text(json.dumps(SIZES | {"model_type": "llama", "draft_vocab_size": 4}))
    torch.save({"d2t": torch.arange(4)}, folder / "pytorch_model.bin")
    empty_hub.publish(folder)
    pull_model(NAME)
    empty_hub.refusal = 500, {}
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", outage == "offline")
    monkeypatch.setattr(fetching, "RECHECK_SECONDS", 0)
    [file] = replace(Checkpoint.open(NAME), allows_pickle=True).weight_files()
    assert file.read_bytes() == (folder / "pytorch_model.bin").read_bytes()


def test_a_mirror_whose_index_is_ahead_of_its_files_gives_the_commit_that_it_holds(hub, sharded):
    hub.unheld = "a" * 40
    assert torch.equal(logits(NAME), logits(sharded)) and Checkpoint.open(NAME).folder.name == hub.latest


@pytest.mark.parametrize("damage", [lambda data: data[: len(data) // 2], lambda data: bytes(len(data))])
def test_a_damaged_file_in_the_hubs_cache_is_fetched_again(hub, damage):
    expected, folder, damaged = logits(NAME), Checkpoint.open(NAME).folder, ["config.json", hub.shards[0]]
    for name in damaged:
        (folder / name).chmod(0o644)
        (folder / name).write_bytes(damage((folder / name).read_bytes()))
    hub.sent.clear()
    assert torch.equal(logits(NAME), expected) and hub.sent == damaged


def test_changed_bytes_inside_a_cached_tensor_are_fetched_again(hub):
    expected, file = logits(NAME), Checkpoint.open(NAME).folder / hub.shards[0]
    file.chmod(0o644)
    file.write_bytes(file.read_bytes()[:-4096] + bytes(4096))
    hub.sent.clear()
    assert torch.equal(logits(NAME), expected) and hub.sent == hub.shards[:1]


def test_the_model_follows_the_hubs_cache_to_a_new_place(hub, tmp_path, monkeypatch):
    expected = logits(NAME)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "elsewhere"))
    assert Checkpoint.open(NAME).folder.is_relative_to(tmp_path / "elsewhere") and torch.equal(logits(NAME), expected)


@pytest.mark.parametrize("outage", ["offline", "failing"])
def test_a_model_that_another_program_cached_loads_without_the_hub(hub, sharded, tmp_path, monkeypatch, outage):
    shutil.copytree(sharded, folder := tmp_path / "fuller")
    (folder / "trainer_state.json").write_text("{}")
    hub.publish(folder)
    huggingface_hub.snapshot_download(NAME, ignore_patterns="trainer_state.json")
    hub.refusal = 500, {}
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", outage == "offline")
    hub.asked.clear()
    assert torch.equal(logits(NAME), logits(sharded))
    assert len(hub.asked) == (outage == "failing")  # the client's retries would take half a minute


@pytest.mark.parametrize(
    "refusal",
    [
        (401, {"X-Error-Code": "RepoNotFound"}),
        (401, {"X-Error-Message": "Invalid credentials in Authorization header"}),
        (403, {}),
    ],
    ids=str,
)
@pytest.mark.parametrize("name", [NAME, f"{NAME}/tiny.gguf"])
def test_a_private_model_asks_for_a_login(hub, refusal, name):
    hub.refusal = refusal
    with pytest.raises(ModelError, match="hf auth login"):
        Checkpoint.open(name)


def test_a_download_shows_progress_in_a_log(hub, monkeypatch, capsys):
    monkeypatch.setattr(progress, "LOG_INTERVAL_SECONDS", 0)
    logits(NAME)
    assert f"Downloading {hub.shards[0]}: 100%" in capsys.readouterr().err


def test_an_index_that_is_left_over_from_other_weights_is_passed_over(hub, sharded, tmp_path):
    tiny_checkpoint(folder := tmp_path / "stale", num_hidden_layers=1)
    expected = logits(folder)
    (folder / "model.safetensors.index.json").write_bytes((sharded / "model.safetensors.index.json").read_bytes())
    hub.publish(folder)
    assert torch.equal(logits(NAME), expected) and torch.equal(logits(folder), expected)


def test_ctrl_c_does_not_wait_for_a_download_and_the_hub_is_asked_for_nothing_but_the_model(hub, sharded, tmp_path):
    hub.slow = {hub.shards[-1]}
    command = [sys.executable, "-m", "treadle", "chat", "Hello", "-m", NAME]
    with interruptible(command, stderr=subprocess.PIPE, text=True, start_new_session=True) as process:
        try:
            assert hub.trickling.wait(3 * PATIENCE)
            os.killpg(process.pid, signal.SIGINT)
            assert process.wait(PATIENCE) == 130 and "Traceback" not in process.stderr.read()
        finally:
            process.kill()
    assert all(NAME in path for path in hub.asked) and not list(tmp_path.rglob("*.incomplete"))
    hub.slow, hub.sent = set(), []
    assert torch.equal(logits(NAME), logits(sharded)) and hub.sent == hub.shards[-1:]
