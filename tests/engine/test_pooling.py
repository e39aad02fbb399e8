"""What a pooling model says that it takes, which counts against a server's memory budget."""

import pytest

from tests.tiny import SIZES
from treadle_engine.options import EngineOptions
from treadle_engine.pooling.model import PoolingModel
from treadle_engine.pooling.recipe import read_recipe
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
