"""`pytorch_model.bin` is read only where that is allowed, and only if it holds nothing but tensors."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from treadle_engine.weights.checkpoint import Checkpoint
from treadle_engine.weights.safetensors.tensors import SafetensorsReader
from treadle_types.errors import ModelError


@pytest.fixture
def checkpoint(tmp_path):
    (tmp_path / "config.json").write_text('{"draft_vocab_size": 4}')
    return Checkpoint.open(tmp_path)


def read(checkpoint):
    return SafetensorsReader("head", replace(checkpoint, allows_pickle=True).weight_files())


def test_tensors_are_read_whatever_their_layout(checkpoint):
    matrix = torch.randn(3, 4).bfloat16()
    saved = {"transposed": matrix.T, "part": matrix[1], "parameter": torch.nn.Parameter(torch.ones(()))}
    torch.save(saved, checkpoint.folder / "pytorch_model.bin")
    tensors = read(checkpoint)
    for name, expected in saved.items():
        found = tensors.claim(name, expected.shape)()
        assert torch.equal(found, expected) and found.is_contiguous() and not found.requires_grad


def test_a_checkpoint_cannot_allow_its_own_pickle(checkpoint):
    torch.save({"fc.weight": torch.ones(2)}, checkpoint.folder / "pytorch_model.bin")
    with pytest.raises(ModelError, match="only safetensors"):
        checkpoint.weight_files()
    index = {"weight_map": {"fc.weight": "pytorch_model.bin"}}
    (checkpoint.folder / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(ModelError, match="not a safetensors file"):
        checkpoint.weight_files()


def test_anything_but_named_tensors_is_refused(checkpoint):
    file, mark = checkpoint.folder / "pytorch_model.bin", checkpoint.folder / "mark"

    class Touch:
        def __reduce__(self):
            return Path.touch, (mark,)

    for content in ({"fc.weight": Touch()}, {"step": 3}, [torch.ones(2)]):
        torch.save(content, file)
        with pytest.raises(ModelError, match="holds more than named tensors"):
            read(checkpoint)
    assert not mark.exists()
    file.write_bytes(file.read_bytes()[:100])
    with pytest.raises(ModelError, match="is damaged"):
        read(checkpoint)
