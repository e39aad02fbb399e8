"""The dtype that a checkpoint gets on a card. Tensors without memory stand for the card's."""

import json
from dataclasses import replace

import pytest
import torch

from tests.engine.models.test_families import CASES
from tests.sdk.cores.pooling.checkpoints import save_model
from tests.tiny import tiny_checkpoint
from treadle_engine.backends.select import substitute_backend
from treadle_engine.backends.triton.backend import TritonBackend
from treadle_engine.models.model import Model
from treadle_engine.options import EngineOptions
from treadle_engine.platforms import builtin
from treadle_engine.pooling.model import PoolingModel
from treadle_engine.pooling.recipe import read_recipe
from treadle_engine.weights.checkpoint import Checkpoint
from treadle_engine.weights.dtypes import choose_dtype
from treadle_types.errors import ModelError


def card(**capabilities):
    return substitute_backend(TritonBackend(replace(builtin.nvidia(80), device="meta", **capabilities)))


@pytest.mark.parametrize(
    ("stored", "asked", "has_bfloat16", "expected"),
    [
        ("float32", "auto", True, "bfloat16"),
        ("float32", "auto", False, "float32"),
        ("float32", "float32", True, "float32"),
        ("float16", "auto", True, "float16"),
        ("bfloat16", "auto", False, "bfloat16"),  # as on a plug-in's platform that says nothing of it
        ("bfloat16", "float32", False, "float32"),
    ],
)
def test_float32_is_narrowed_only_to_bfloat16(tmp_path, stored, asked, has_bfloat16, expected):
    tiny_checkpoint(tmp_path, num_hidden_layers=1).to(getattr(torch, stored)).save_pretrained(tmp_path)
    with card(bfloat16=has_bfloat16):
        model = Model(Checkpoint.open(tmp_path), EngineOptions(dtype=asked))
    assert (model.dtype, model.backend.buffer(1, 1).dtype) == (expected, getattr(torch, expected))


@pytest.mark.parametrize("stored", ["bfloat16", "float16"])
def test_without_bfloat16_a_family_that_overflows_runs_in_float32(tmp_path, stored):
    family, config = CASES["gemma3"]
    tiny_checkpoint(tmp_path, family, **config).to(getattr(torch, stored)).save_pretrained(tmp_path)
    with card(bfloat16=False, lacks_bfloat16=True, card="T4"):
        model = Model(Checkpoint.open(tmp_path), EngineOptions())
        assert (model.dtype, model.backend.buffer(1, 1).dtype) == ("float32", torch.float32)
        for asked, reason in (("float16", "overflow float16"), ("bfloat16", "T4 has no bfloat16")):
            with pytest.raises(ModelError, match=reason):
                Model(Checkpoint.open(tmp_path), EngineOptions(dtype=asked))


@pytest.mark.parametrize(("family", "expected"), [("t5", "float32"), ("llama", "float16")])
def test_bfloat16_becomes_float16_with_a_notice_but_not_for_t5(tmp_path, family, expected, caplog):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": family}))
    backend = TritonBackend(replace(builtin.nvidia(75), device="meta"))
    assert choose_dtype(Checkpoint(family, tmp_path), backend, "auto", "bfloat16") == expected
    assert ("runs in float16" in caplog.text) == (expected == "float16")


@pytest.mark.parametrize(("capability", "expected"), [(70, "float32"), (75, "float32"), (80, "bfloat16")])
def test_t5_never_computes_in_float16(tmp_path, capability, expected):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "t5"}))
    checkpoint, backend = Checkpoint("t5", tmp_path), TritonBackend(replace(builtin.nvidia(capability), device="meta"))
    assert choose_dtype(checkpoint, backend, "auto", "float16") == expected
    assert backend.buffer(1, 1).dtype == getattr(torch, expected)
    with pytest.raises(ModelError, match="overflow float16"):
        choose_dtype(checkpoint, backend, "float16", "float32")


@pytest.mark.parametrize("family", ["bert", "qwen3"])
def test_pooling_models_stay_in_float32_unless_asked(tmp_path, family):
    save_model(tmp_path, family)
    checkpoint = Checkpoint.open(tmp_path)
    for asked, expected in (("auto", torch.float32), ("bfloat16", torch.bfloat16)):
        with card():
            model = PoolingModel(checkpoint, read_recipe(checkpoint), EngineOptions(dtype=asked))
        assert model.backend.buffer(1, 1).dtype == expected
