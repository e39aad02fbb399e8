"""Options and requests are refused by name, and the KV cache is sized from what is really available."""

import math

import numpy as np
import pytest

from treadle_engine.generation.validation import RequestLimits, check_request
from treadle_engine.options import EngineOptions
from treadle_engine.request import EngineRequest, MediaInput, SamplingParams
from treadle_engine.runtime.memory import available_memory, plan_pages
from treadle_types.errors import ContextLengthError, RequestError
from treadle_types.load_options import parse_size

LIMITS = RequestLimits(vocab_size=100, max_context=64, cache_tokens=32, has_tokenizer=True, has_encoder=True)
BAD_SAMPLING = {
    "temperature": [-0.1, math.nan, math.inf, "1", None, True],
    "top_p": [1.1, -1, math.nan],
    "min_p": [2, math.nan],
    "typical_p": [-0.1, 2, math.nan],
    "top_k": [-2, 1.5],
    "presence_penalty": [2.1, math.nan],
    "frequency_penalty": [-3, math.nan],
    "repetition_penalty": [0, math.nan, 1e300],
    "n": [0, 129, 1.0],
    "max_tokens": [0, -1, 2.5],
    "min_tokens": [-1, 11],
    "seed": [1.5, "7", 2**64],
    "logprobs": [-1, 101, True],
    "logit_bias": [{100: 1}, {-1: 1}, {"1": 1}, {1: math.nan}, {1: 101}, [1]],
    "stop": ["word", [""], [1], ["x"] * 65],
    "bad_words": ["word", [""], ["\ud800"]],
    "stop_token_ids": [[100], [1.0], 3],
    "ignore_eos": ["no"],
    "skip_special_tokens": [None],
    "prompt_logprobs": [3],
    "beam_width": [0, 129, 2.0],
    "length_penalty": [math.nan, 11],
    "logits_processors": ["name", {"name": 1}],
}


@pytest.mark.parametrize("name", SamplingParams.__dataclass_fields__)
def test_each_sampling_option_is_checked_by_name(name):
    for value in BAD_SAMPLING[name]:
        with pytest.raises(RequestError, match=rf"\b{name}\b"):
            check_request(EngineRequest([1], SamplingParams(**{"max_tokens": 10, name: value})), LIMITS)


@pytest.mark.parametrize(
    ("prompt", "error", "message"),
    [
        ([], RequestError, "empty"),
        ([1, 100], RequestError, "has 100"),
        ([1.5], RequestError, "has 1.5"),
        ([1] * 70, ContextLengthError, "70 tokens.*holds 64"),
        (np.ones(40, int), ContextLengthError, "40 tokens.*holds 32.*kv_cache_size"),
    ],
)
def test_bad_prompts(prompt, error, message):
    with pytest.raises(error, match=message):
        check_request(EngineRequest(prompt), LIMITS)


@pytest.mark.parametrize("positions", [[[]], [[-1]], [[4]], [[2, 1]], [[0, 1], [1, 2]]])
def test_bad_media_positions(positions):
    with pytest.raises(RequestError, match="position"):
        check_request(EngineRequest([1] * 4, media=[MediaInput("key", each, {}) for each in positions]), LIMITS)


def test_sizes():
    sizes = {"2GiB": 2**31, "1.5 MiB": 3 * 2**19, "500MB": 5 * 10**8, "4kib": 4096, "123": 123, 77: 77}
    assert {text: parse_size("size", text) for text in sizes} == sizes


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("kv_cache_size", value) for value in ("lots", "-1GiB", 0.9, None, "2iB")],
        ("encoder_cache_size", "auto"),
        ("step_tokens", 0),
        ("max_sequences", "8"),
        ("max_waiting", -1),
        ("trust_remote_code", "no"),
        ("draft_model", 1),
        ("placement", "cloud"),
    ],
)
def test_bad_engine_options(name, value):
    with pytest.raises(RequestError, match=name):
        EngineOptions(**{name: value})


def test_a_chosen_size_is_used_whole():
    assert plan_pages(EngineOptions(kv_cache_size="1MiB"), 4096, 512, "cpu") == (256, 256)
    with pytest.raises(RequestError, match="kv_cache_size"):
        plan_pages(EngineOptions(kv_cache_size=4095), 4096, 512, "cpu")


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/memory.max": "max", "sys/fs/cgroup/memory.current": "1"}, 8192),
        (
            {
                "proc/self/cgroup": "0::/outer/inner",
                "sys/fs/cgroup/outer/memory.max": "5000\n",
                "sys/fs/cgroup/outer/memory.current": "3000\n",
                "sys/fs/cgroup/outer/memory.stat": "anon 2500\ninactive_file 500\n",
            },
            2500,
        ),
        (
            {
                "proc/self/cgroup": "5:cpu:/\n4:memory:/docker/abc",
                "sys/fs/cgroup/memory/memory.limit_in_bytes": "4000",
                "sys/fs/cgroup/memory/memory.usage_in_bytes": "1000",
            },
            3000,
        ),
    ],
)
def test_available_memory_heeds_control_groups(tmp_path, files, expected):
    for name, text in {"proc/meminfo": "MemTotal: 16 kB\nMemAvailable: 8 kB\n", **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert available_memory(tmp_path) == expected
