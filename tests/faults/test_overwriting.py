"""A checkpoint that is overwritten on disk changes no loaded model, and leaves nothing stale in the cache."""

import os
import shutil
import time

import pytest
import torch
from safetensors.torch import load, save

from tests.engine import driving
from tests.engine.weights.test_loading import logits, packs
from tests.tiny import tiny_checkpoint
from treadle_engine.weights import fingerprints, loader, store
from treadle_engine.weights.safetensors.tensors import SafetensorsReader
from treadle_types.errors import ModelError


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    tiny_checkpoint(folder := tmp_path_factory.mktemp("original"), vocab_size=1000, num_hidden_layers=1)
    return folder


@pytest.fixture
def folder(original, tmp_path, monkeypatch):
    monkeypatch.setenv("TREADLE_CACHE", str(tmp_path / "cache"))
    return shutil.copytree(original, tmp_path / "model")


def negate(folder):
    """In place, and with the same size and time of modification, as `cp -p` or `rsync --inplace` may leave it."""
    file = folder / "model.safetensors"
    before, weights = file.stat(), load(file.read_bytes())
    file.write_bytes(save({name: -tensor for name, tensor in weights.items()}, {"format": "pt"}))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert file.stat().st_size == before.st_size


def scores(engine):
    return driving.ask(engine, [5, 600, 7, 900], prompt_logprobs=True, max_tokens=1).last.prompt_logprobs


@pytest.mark.parametrize("large_table", [False, True])
@pytest.mark.parametrize(
    "options", [{}, {"quantization": "int8"}, {"backend": "reference"}, {"fallback": True}], ids=str
)
def test_a_loaded_model_outlives_its_checkpoint(folder, monkeypatch, options, large_table):
    if large_table:
        monkeypatch.setattr(loader, "LARGE_TABLE_BYTES", 0)
    with driving.load(folder, **options) as engine:
        expected = scores(engine)
        negate(folder)
        assert scores(engine) == expected
        (folder / "model.safetensors").write_bytes(b"")
        assert scores(engine) == expected


def test_a_large_table_is_mapped_from_the_cache_and_not_held_in_memory(folder, monkeypatch):
    psutil = pytest.importorskip("psutil")
    monkeypatch.setattr(loader, "LARGE_TABLE_BYTES", 0)
    for _ in ("written", "found"):
        with driving.load(folder):
            (table,) = packs(folder)
            (mapping,) = (each for each in psutil.Process().memory_maps() if each.path == str(table))
            assert mapping.rss < table.stat().st_size / 2


def test_a_file_that_changes_during_the_load_is_an_error(folder):
    tensors = SafetensorsReader("tiny", [folder / "model.safetensors"])
    negate(folder)
    with pytest.raises(ModelError, match="changed while it was being read"):
        tensors.read("lm_head.weight")


def test_a_sleeping_model_does_not_wake_with_other_weights(folder, original):
    with driving.load(folder) as engine:
        expected = scores(engine)
        engine.sleep()
        negate(folder)
        with pytest.raises(ModelError, match="changed since it was loaded"):
            engine.wake()
        shutil.copy(original / "model.safetensors", folder)
        engine.wake()
        assert scores(engine) == expected


def test_packs_follow_the_contents_of_their_source_and_not_its_times(folder, tmp_path, monkeypatch):
    old = logits(folder, quantization="int8")
    negate(folder)
    new = logits(folder, quantization="int8")
    assert torch.equal(new, logits(shutil.copytree(folder, tmp_path / "copy"), quantization="int8"))
    assert not torch.equal(new, old)
    (folder / "model.safetensors").touch()
    monkeypatch.delattr(loader, "quantize")
    assert torch.equal(logits(folder, quantization="int8"), new)


def test_an_unchanged_checkpoint_is_hashed_once(folder, monkeypatch):
    expected = logits(folder)
    monkeypatch.setattr(fingerprints, "_known", {})
    monkeypatch.delattr(fingerprints, "_hash")
    assert torch.equal(logits(folder), expected)


def test_packs_whose_bytes_have_only_moved_are_rebuilt(folder):
    expected = logits(folder, quantization="int8")
    for file in packs(folder):
        data = file.read_bytes()
        file.write_bytes(data[:512] + data[1024:1536] + data[512:1024] + data[1536:])
    assert torch.equal(logits(folder, quantization="int8"), expected)


def test_packs_of_a_deleted_checkpoint_go_after_a_week(folder, tmp_path):
    others = [shutil.copytree(folder, tmp_path / name) for name in ("deleted", "kept")]
    for other in others:
        logits(other, quantization="int8")
    count = len(packs(folder))
    shutil.rmtree(others[0])
    for place in (tmp_path / "cache").glob("packed-*/*"):
        os.utime(place, (time.time() - 2 * store.ORPHANED_SECONDS,) * 2)
    logits(folder, quantization="int8")
    assert len(packs(folder)) == count
