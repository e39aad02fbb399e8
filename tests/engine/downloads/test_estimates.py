"""What weights are expected to take is close to what they take once loaded."""

import pytest

from tests.engine.weights.gguf.test_gguf import SIZES, write
from tests.tiny import tiny_checkpoint
from treadle_engine.downloads.estimates import converted_bytes, estimate_weight_bytes
from treadle_engine.models.model import Model
from treadle_engine.options import EngineOptions
from treadle_engine.weights.checkpoint import Checkpoint


@pytest.mark.parametrize("width", [192, 256], ids=["a small decoder", "another"])
def test_int4_is_estimated_within_a_twentieth(tmp_path, width):
    sizes = {"hidden_size": width, "intermediate_size": 512, "num_hidden_layers": 20, "vocab_size": 4096}
    tiny_checkpoint(tmp_path, **sizes, tie_word_embeddings=True)
    checkpoint, keywords = Checkpoint.open(tmp_path), {"quantization": "int4", "device": "cpu"}
    loaded = Model(checkpoint, EngineOptions(**keywords)).weights.stored_bytes
    assert estimate_weight_bytes(checkpoint, keywords) == pytest.approx(loaded, rel=0.05)


def test_an_encoder_gets_no_more_bits_for_being_small(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "bert", "hidden_size": 384}')
    assert converted_bytes(Checkpoint.open(tmp_path), 8000, "int4", EngineOptions(device="cpu")) == 5000


@pytest.mark.parametrize("kind", ["F16", "Q8_0"])
def test_a_gguf_file_is_not_taken_for_float32(tmp_path, kind):
    file = write(tmp_path / "model.gguf", tiny_checkpoint(tmp_path, **SIZES), "llama", lambda name: kind)
    estimate = estimate_weight_bytes(Checkpoint.open(file), {"dtype": "bfloat16"})
    assert estimate == pytest.approx(file.stat().st_size, rel=0.05)
