"""`treadle models`, on caches of the test's own."""

import io
import json
import shutil
import subprocess
import sys

import pytest
import torch
from huggingface_hub import constants, scan_cache_dir

from tests.engine.models.test_adapters import adapted
from tests.engine.models.test_families import load
from tests.engine.weights.test_loading import logits
from tests.faults.hub import NAME
from tests.tiny import tiny_checkpoint
from treadle.cli import main
from treadle_engine import format_size
from treadle_engine.weights import hub as fetching
from treadle_engine.weights.checkpoint import Checkpoint

OTHER = f"{NAME}-2"  # the hub gives the same files and commit under any name


@pytest.fixture
def folder(empty_hub, tmp_path):
    tiny_checkpoint(tmp_path / "mine", num_hidden_layers=1)
    empty_hub.publish(tmp_path / "mine")
    return tmp_path / "mine"


@pytest.fixture
def listed(capsys):
    def listed():
        capsys.readouterr()
        assert main(["models", "--json"]) == 0
        return {model["name"]: model for model in json.loads(capsys.readouterr().out)}

    return listed


def size(folder):
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file() and not file.is_symlink())


def go_offline(monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(fetching, "RECHECK_SECONDS", 0)


def test_a_pulled_model_loads_offline_and_is_listed_with_its_packs(folder, tmp_path, listed, monkeypatch):
    assert listed() == {} and main(["models", "pull", NAME]) == 0
    downloaded = size(tmp_path / "hub/models--someone--tiny")
    assert listed()[NAME]["bytes"] == downloaded > size(folder)
    go_offline(monkeypatch)
    assert torch.equal(logits(NAME), logits(folder))
    logits(NAME, quantization="int8")
    assert (
        listed()[NAME]["bytes"] - downloaded == listed()[NAME]["packed_bytes"] == size(tmp_path / "ours/packed-v3") > 0
    )
    script = "import sys, treadle.cli; treadle.cli.main(['models']); assert 'torch' not in sys.modules"
    assert NAME in subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, text=True).stdout


def test_a_pull_fetches_a_newer_revision_at_once(empty_hub, folder):
    logits(NAME)
    tiny_checkpoint(folder, num_hidden_layers=2)
    empty_hub.publish(folder)
    assert main(["models", "pull", NAME]) == 0 and torch.equal(logits(NAME), logits(folder))


def test_a_pull_fetches_an_embedding_models_later_modules(empty_hub, folder):
    (folder / "2_Dense").mkdir()
    shutil.copy(folder / "model.safetensors", folder / "2_Dense")
    empty_hub.publish(folder)
    assert main(["models", "pull", NAME]) == 0 and (Checkpoint.open(NAME).folder / "2_Dense/model.safetensors").exists()


def test_removing_a_model_leaves_the_others_and_a_users_own_files(folder, tmp_path, listed):
    expected, *_ = (logits(name, quantization="int8") for name in (NAME, OTHER, folder))
    before, own = listed(), size(folder)
    assert before[str(folder)]["downloaded_bytes"] == 0 < before[str(folder)]["bytes"]
    for name in (NAME, str(folder), OTHER):
        assert main(["models", "remove", name]) == 0
        del before[name]
        assert listed() == before
    assert size(folder) == own and not size(tmp_path / "ours/packed-v3")
    assert torch.equal(logits(NAME, quantization="int8"), expected)


def test_removing_names_what_goes_and_asks_on_a_terminal(folder, tmp_path, listed, capsys, monkeypatch):
    def remove(typed, *flags):
        monkeypatch.setattr(sys, "stdin", io.StringIO(typed))
        for stream in (sys.stdin, sys.stderr):
            monkeypatch.setattr(stream, "isatty", lambda: True)
        return main(["models", "remove", NAME, *flags]), capsys.readouterr().err

    logits(NAME, quantization="int8")
    before = listed()
    downloaded, packed = (format_size(before[NAME][key]) for key in ("downloaded_bytes", "packed_bytes"))
    status, said = remove("y\n", "--dry-run")
    assert f"{downloaded} of downloads in {tmp_path / 'hub/models--someone--tiny'}" in said and "other programs" in said
    assert f"{packed} of Treadle's packed cache in {tmp_path / 'ours'}" in said
    assert (status, listed()) == (0, before)
    for typed in ("", "\n", "no\n"):
        assert remove(typed) == (1, f"{said}Remove {NAME}? [y/N] treadle: kept {NAME}\n") and listed() == before
    assert remove("Y\n")[0] == 0 and listed() == {}
    assert main(["models", "pull", NAME]) == 0 and remove("", "--yes")[0] == 0 and listed() == {}


@pytest.mark.parametrize("action", ["pull", "remove"])
def test_json_is_refused_where_nothing_is_listed(action, capsys):
    assert main(["models", "--json", action, NAME]) == 2
    assert f"does not apply to {action}" in capsys.readouterr().err


def test_what_is_not_listed_is_not_removed(folder, tmp_path, listed, capsys):
    logits(NAME, quantization="int8")
    before, total = listed(), size(tmp_path)
    blobs = tmp_path / "hub/models--someone--tiny/blobs"
    for name in ("someone", "", "*", f"{NAME}:Q4_0", f"{NAME}/..", folder, tmp_path, blobs, tmp_path / "ours"):
        assert main(["models", "remove", str(name)]) == 2 and "treadle: " in capsys.readouterr().err
    assert listed() == before and size(tmp_path) == total
    assert main(["models", "pull", str(folder)]) == 2


def test_a_repository_that_links_to_a_users_folder_loses_only_the_link(folder, tmp_path, listed, capsys):
    (tmp_path / "hub").mkdir()
    (tmp_path / "hub/models--someone--tiny").symlink_to(folder)
    own = size(folder)
    assert main(["models", "remove", NAME]) == 0 and f"removed {format_size(0)} of" in capsys.readouterr().err
    assert listed() == {} and size(folder) == own


def test_the_packs_of_a_deleted_folder_can_be_removed(folder, listed):
    logits(folder, quantization="int8")
    shutil.rmtree(folder)
    assert list(listed()) == [str(folder)] and main(["models", "remove", str(folder)]) == 0 and listed() == {}


def test_one_quantization_of_a_repository_is_removed_by_its_tag(empty_hub, ggufs, tmp_path, listed):
    empty_hub.publish(ggufs)
    expected, alone = logits(NAME), listed()
    assert main(["models", "pull", f"{NAME}:Q8_0"]) == 0
    logits(f"{NAME}:Q8_0")
    assert listed()[NAME]["tags"] == ["Q4_K_M", "Q8_0"]
    assert main(["models", "remove", f"{NAME}:q8_0"]) == 0 and listed() == alone
    empty_hub.sent.clear()
    assert torch.equal(logits(NAME), expected) and not empty_hub.sent and not scan_cache_dir(tmp_path / "hub").warnings
    assert main(["models", "remove", f"{NAME}:Q4_K_M"]) == 0 and listed() == {}
    assert not any(map(size, (tmp_path / "ours").glob("[gp]*-v*")))


def test_a_pulled_adapter_loads_offline(empty_hub, tmp_path, monkeypatch):
    adapted(tiny_checkpoint(tmp_path / "base", num_hidden_layers=1), tmp_path / "adapter")
    empty_hub.publish(tmp_path / "adapter")
    assert main(["models", "pull", NAME]) == 0
    go_offline(monkeypatch)
    assert load(tmp_path / "base").adapter(NAME) == 1
