"""bitsandbytes' 4-bit checkpoints, read without it.

`bitsandbytes.safetensors` holds what bitsandbytes 0.51's `quantize_4bit` made of random matrices, and under
`.expected` what its `dequantize_4bit` made of that.
"""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.engine.quantization.test_published import SPARSE, WIDE, check, check_size, rewrite
from tests.tiny import tiny_checkpoint
from treadle_engine.backends.select import select_backend
from treadle_engine.quantization.formats import LEVEL_TABLES
from treadle_engine.weights.checkpoint import Checkpoint
from treadle_engine.weights.loader import WeightLoader
from treadle_engine.weights.rows import WeightRows
from treadle_types.errors import ModelError

WRITTEN = load_file(Path(__file__).with_name("bitsandbytes.safetensors"))
NESTED, STATE = "nf4-nested-across-rows", "quant_state.bitsandbytes__nf4"


def as_tensor(state):
    return torch.tensor(list(json.dumps(state).encode()), dtype=torch.uint8)


def multiplied_out(folder, tensors, name):
    """The matrix as the native kernels see it in float32, and whether it is kept as codes."""
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text('{"quantization_config": {"load_in_4bit": true}}')
    ops, (outputs, inputs) = select_backend("native", "cpu"), WRITTEN[f"{name}.expected"].shape
    loader = WeightLoader(Checkpoint.open(folder), ops, "float32", None)
    ops.linear(
        out := torch.empty(inputs, outputs),
        torch.eye(inputs),
        loader.linear([WeightRows(name, (outputs, inputs))], inputs),
    )
    return out.T, loader.forms[0].coding is not None


@pytest.mark.parametrize("name", [name for name in WRITTEN if "." not in name])
def test_values_are_those_of_bitsandbytes_own_dequantization(tmp_path, name):
    values, is_coded = multiplied_out(tmp_path, WRITTEN, name)
    assert is_coded == (name != "fp4-odd")
    assert torch.allclose(values, WRITTEN[f"{name}.expected"], rtol=6e-4, atol=1e-4)  # scales are kept in float16


def quantized(weight, kind):
    levels = torch.tensor(LEVEL_TABLES["nf4" if kind == "nf4" else "bnb_fp4"])
    blocks = weight.reshape(-1, 64)
    scales = blocks.abs().amax(1, keepdim=True).half().float()
    codes = ((blocks / scales)[..., None] - levels).abs().argmin(2)
    tensors = {
        "weight": (codes[:, 0::2] << 4 | codes[:, 1::2]).reshape(-1, 1).byte(),
        "weight.absmax": scales.flatten(),
        "weight.quant_map": levels,
        f"weight.quant_state.bitsandbytes__{kind}": as_tensor({"blocksize": 64, "shape": list(weight.shape)}),
    }
    return tensors, (levels[codes] * scales).view(weight.shape)


@pytest.mark.parametrize(("family", "sizes", "kind"), [("qwen2", WIDE, "nf4"), ("qwen3_moe", SPARSE, "fp4")])
def test_a_checkpoint_with_skipped_modules_runs_and_stays_small(tmp_path, family, sizes, kind):
    def convert(weight, name):
        return ({"weight": weight}, weight.clone()) if "1.self_attn.k_proj" in name else quantized(weight, kind)

    tiny_checkpoint(tmp_path, family, **sizes)
    theirs = rewrite(tmp_path, {"quant_method": "bitsandbytes", "load_in_4bit": True, "load_in_8bit": False}, convert)
    assert check(tmp_path, theirs).quantization == "bitsandbytes"
    check_size(tmp_path)


@pytest.mark.parametrize(
    ("part", "damage", "complaint"),
    [
        ("", lambda codes: codes[:-1], "has shape"),
        (".absmax", lambda scales: scales[:-1], "absmax .* has shape"),
        (".nested_absmax", lambda scales: scales * torch.nan, "not finite"),
        (".nested_quant_map", lambda levels: levels[:16], "nested_quant_map .* has shape"),
        (f".{STATE}", lambda text: text[:-3], "not a JSON object"),
        (f".{STATE}", {"shape": [80, 107]}, r"has shape \[80, 107\]"),
        (f".{STATE}", {"blocksize": 0}, "the blocksize 0"),
        (f".{STATE}", {"nested_blocksize": "256"}, "the nested_blocksize '256'"),
        (f".{STATE}", {"nested_offset": None}, "the nested_offset None"),
    ],
)
def test_an_inconsistent_file_is_refused_by_name(tmp_path, part, damage, complaint):
    tensor = WRITTEN[NESTED + part]
    damaged = damage(tensor) if callable(damage) else as_tensor(json.loads(bytes(tensor.tolist())) | damage)
    with pytest.raises(ModelError, match=complaint):
        multiplied_out(tmp_path, WRITTEN | {NESTED + part: damaged}, NESTED)
