"""T5 and BART on the Triton backend: on the GPU if there is one, otherwise interpreted."""

import pytest

from tests.engine.backends.triton.test_models import DEVICE
from tests.engine.backends.triton.test_self_check import comparing
from tests.engine.driving import Call, load
from tests.engine.models.test_encoder_decoders import assert_like_transformers, prompts, save
from treadle_engine import Checkpoint, EngineOptions
from treadle_engine.selfcheck.models import run_model

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("case", ["t5", "bart"])]


def test_a_batch_matches_transformers(tmp_path, case):
    model = save(tmp_path, case)
    with load(tmp_path, backend="triton", device=DEVICE, kv_cache_size="1MiB", max_context=48) as engine:
        options = {"max_tokens": 3, "logprobs": 5, "ignore_eos": True}
        for prompt, call in [(prompt, Call(engine, prompt, **options)) for prompt in prompts(2, 35)]:
            assert_like_transformers(model, prompt, call.wait())


@pytest.mark.usefixtures("bfloat16")
def test_right_kernels_pass_the_self_check(tmp_path, case):
    save(tmp_path, case)
    ops, errors = comparing("triton")
    run_model(ops, Checkpoint.open(tmp_path), EngineOptions(dtype="bfloat16" if case == "t5" else "float16"))
    assert 0 < max(errors.values()) < 0.7
    assert any("distance_bias" in name for name in errors) == (case == "t5")
