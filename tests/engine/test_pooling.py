"""What a pooling model says that it takes, which counts against a server's memory budget."""

import numpy as np
import pytest

from tests.tiny import SIZES
from treadle_engine.options import EngineOptions
from treadle_engine.pooling.model import PoolingModel
from treadle_engine.pooling.recipe import read_recipe
from treadle_engine.pooling.trunk import PoolingInput
from treadle_engine.weights.checkpoint import Checkpoint


@pytest.mark.parametrize("family", ["bert", "llama"])
def test_memory_bytes_follows_the_weights_as_loaded(tmp_path, family):
    from transformers import AutoConfig, AutoModel

    config = AutoConfig.for_model(family, **SIZES | {"hidden_size": 256, "intermediate_size": 1024})
    AutoModel.from_config(config).save_pretrained(tmp_path)
    checkpoint, stored = Checkpoint.open(tmp_path), (tmp_path / "model.safetensors").stat().st_size
    plain, int8 = (
        PoolingModel(checkpoint, read_recipe(checkpoint), EngineOptions(device="cpu", quantization=number)).memory_bytes
        for number in (None, "int8")
    )
    assert 0.9 * stored < plain <= stored
    assert 0.25 * plain < int8 < 0.5 * plain


def test_memory_bytes_counts_the_cache_that_a_decoder_has_written(tmp_path):
    from transformers import AutoConfig, AutoModel

    AutoModel.from_config(config := AutoConfig.for_model("llama", **SIZES)).save_pretrained(tmp_path)
    checkpoint = Checkpoint.open(tmp_path)
    model = PoolingModel(checkpoint, read_recipe(checkpoint), EngineOptions(device="cpu", dtype="float32"))
    weights = model.memory_bytes
    for length in (128, 16):
        list(model.run([PoolingInput(np.ones(length, np.int32))]))
    token_bytes = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim * 4
    assert 128 <= (model.memory_bytes - weights) / token_bytes < 2 * 128  # a backend may pad each head
