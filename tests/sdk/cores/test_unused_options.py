"""What a model has no use for is refused by name, and not dropped."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.sdk.cores.pooling.checkpoints import pooling, save_model, save_modules
from tests.tiny import tiny_checkpoint
from treadle import LLM, ModelError


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    speech, embedder = tmp_path_factory.mktemp("speech"), tmp_path_factory.mktemp("embedder")
    (speech / "config.json").write_text('{"model_type": "whisper"}')
    save_model(embedder)
    save_modules(embedder, pooling(pooling_mode_mean_tokens=True))
    return {"speech": speech, "pooling": embedder}


@pytest.mark.parametrize("kind", ["speech", "pooling"])
@pytest.mark.parametrize(
    ("name", "value"), [("draft_model", "a/b"), ("speculation", "lookup"), ("encoder_cache_size", 1)]
)
def test_an_option_for_chat_models_is_refused_for_others(folders, kind, name, value):
    with pytest.raises(ModelError, match=f"{name} is for chat models, .* a {kind} model"):
        LLM(folders[kind], **{name: value})


@pytest.mark.parametrize(("name", "value"), [("kv_dtype", "int8"), ("kv_cache_size", "1GiB")])
def test_an_encoder_refuses_options_for_a_kv_cache(folders, name, value):
    with pytest.raises(ModelError, match=f"{name} does not apply"):
        LLM(folders["pooling"], **{name: value})


def test_a_model_with_only_recurrent_layers_refuses_kv_dtype(tmp_path):
    tiny_checkpoint(tmp_path, "mamba")
    with pytest.raises(ModelError, match="kv_dtype does not apply"):
        LLM(tmp_path, kv_dtype="int8")


@pytest.mark.parametrize("described", [None, {"quant_method": "modelopt"}, {"quant_method": "unheard-of"}], ids=str)
@pytest.mark.parametrize("suffix", ["_scale", "_scale_inv"])
def test_the_fallback_does_not_take_codes_for_weights(tmp_path, described, suffix):
    tiny_checkpoint(tmp_path, num_hidden_layers=1)
    weights = {name: tensor.clone() for name, tensor in load_file(tmp_path / "model.safetensors").items()}
    name = "model.layers.0.mlp.up_proj.weight"
    weights |= {name: (weights[name] * 100).to(torch.float8_e4m3fn), name + suffix: torch.tensor(0.01)}
    save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
    if described:
        config = json.loads((tmp_path / "config.json").read_text())
        (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": described}))
    with pytest.raises(ModelError, match=r"quantized|transformers cannot load"):
        LLM(tmp_path, fallback=True)
