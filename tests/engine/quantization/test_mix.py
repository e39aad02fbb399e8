"""Which matrices of an int4 model get more bits, and what those bits buy."""

import pytest
import torch

from tests.engine.models.test_families import load
from tests.tiny import tiny_checkpoint
from treadle_engine.backends.reference import ReferenceBackend
from treadle_engine.quantization.formats import MatrixFormat
from treadle_engine.quantization.mix import Int4Mix
from treadle_engine.quantization.quantize import quantize, rotate, rotated_values
from treadle_engine.weights.checkpoint import Checkpoint
from treadle_engine.weights.loader import WeightLoader
from treadle_engine.weights.rows import WeightRows


def bits_a_weight(mix, vocabulary, inner, keys, layers, experts=1):
    """Of a decoder with tied embeddings, whose matrices are chosen in the order in which they load."""
    width, common = mix.width, vocabulary // 4
    sizes = [(mix.sensitive(common * width), common, width), (mix.medium, vocabulary - common, width)]
    mix.last_layer = f"{layers - 1}."
    for layer in range(layers):
        if number := mix.sensitive((width + 2 * keys) * width):
            sizes.append((number, width + 2 * keys, width))
        shapes = [(width + 2 * keys, width)] * (not number)
        for shape in [*shapes, (width, width), (inner, width, True, experts), (width, inner, False, experts)]:
            sizes.append((mix.ordinary(f"{layer}.weight", MatrixFormat("int4", *shape)), *shape))
    forms = [MatrixFormat(*size) for size in sizes]
    return 8 * sum(form.experts * form.rows * form.row_bytes for form in forms) / mix.weights


@pytest.mark.parametrize(
    ("weights", "width", "sizes", "q4_k_m"),
    [
        pytest.param(134_500_000, 576, (49152, 1536, 192, 30), 6.17, id="SmolLM2-135M"),
        pytest.param(1_334_000_000, 1024, (49155, 512, 512, 24, 32), 4.9, id="Granite MoE"),
        pytest.param(3_075_000_000, 2048, (128256, 11008, 512, 36), 4.96, id="SmolLM3-3B"),
    ],
)
def test_int4_takes_no_more_bytes_than_q4_k_m(weights, width, sizes, q4_k_m):
    assert q4_k_m - 0.2 < bits_a_weight(Int4Mix(weights, any_bits=True, width=width), *sizes) <= q4_k_m
    assert bits_a_weight(Int4Mix(weights, any_bits=False, width=width), *sizes) < 4.75


def test_a_decoder_gets_more_bits_for_its_outputs_and_its_last_layer(tmp_path):
    tiny_checkpoint(tmp_path, hidden_size=256, intermediate_size=512, num_hidden_layers=2)
    forms = load(tmp_path, quantization="int4").decoder.parts.loader.forms
    assert [form.number for form in forms if form.gated] == ["int4", "int6"]
    assert [form.number for form in forms if form.inputs == 512] == ["int5", "int6"]


@pytest.mark.parametrize(("width", "number"), [(0, "int6"), (96, "int8")], ids=["usual", "a small decoder"])
def test_a_sensitive_matrix_gets_six_or_eight_bits(tmp_path, width, number):
    tiny_checkpoint(tmp_path)
    loader = WeightLoader(Checkpoint.open(tmp_path), ReferenceBackend(), "auto", "int4")
    loader.mix.width = width
    loader.linear({"model.layers.0.self_attn.q_proj": 96}, 96, sensitive=True)
    assert loader.forms[-1].number == number


def test_a_rank_gives_its_share_of_a_matrix_the_bits_of_the_whole(tmp_path):
    tiny_checkpoint(tmp_path, hidden_size=256, intermediate_size=512, num_hidden_layers=2)
    loader = WeightLoader(Checkpoint.open(str(tmp_path)), ReferenceBackend(), "auto", "int4")
    down = WeightRows("model.layers.0.mlp.down_proj.weight", (256, 512), columns=range(128))
    loader.matrix([down], MatrixFormat("int4", 256, 128))
    assert loader.forms[-1].number == "int5"


@pytest.mark.parametrize(("number", "error"), [("int4", 7.5e-3), ("int5", 2.6e-3), ("int6", 6.6e-4)])
def test_each_bit_lowers_the_squared_error(number, error):
    torch.manual_seed(0)
    weight, form = torch.randn(128, 256), MatrixFormat(number, 128, 256)
    weight[0] = 0
    rounded = quantize(weight, form)
    values = rotate(rotated_values(rounded, form)) * rounded.input_scale
    assert (values - weight).square().mean() < error
    assert values[0].abs().max() < 1e-5
