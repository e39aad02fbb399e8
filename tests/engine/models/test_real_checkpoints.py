"""Published checkpoints against float32 transformers, on prose."""

import math
from pydoc_data.topics import topics

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from treadle_engine.models.model import Model
from treadle_engine.options import EngineOptions
from treadle_engine.scheduling.plan import Chunk, StepPlan
from treadle_engine.tokenizer import Tokenizer
from treadle_engine.weights.checkpoint import Checkpoint

LENGTH, CHUNK = 2000, 125
MODELS = [
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "ibm-granite/granite-3.1-1b-a400m-instruct",
    "HuggingFaceTB/SmolLM3-3B",
    "HuggingFaceTB/SmolVLM-256M-Instruct",
    "HuggingFaceTB/SmolVLM-500M-Instruct",
]


def prose_tokens(checkpoint, length=LENGTH):
    prose = "\n".join(topics[topic] for topic in ("objects", "execmodel", "exceptions", "types"))
    return torch.tensor(Tokenizer.load(checkpoint).encode(prose)[: length + 1])


def our_logprobs(checkpoint, tokens, **options):
    model = Model(checkpoint, EngineOptions(**options))
    model.allocate(128)
    results = []
    for start in range(0, len(tokens) - 1, CHUNK):
        model.forward(StepPlan([Chunk(tokens[start : start + CHUNK].tolist(), start, range(128))]))
        results.append(model.head(range(CHUNK)).log_softmax(-1).gather(1, tokens[start + 1 : start + 1 + CHUNK, None]))
    return torch.cat(results)


@torch.no_grad()
def their_logprobs(checkpoint, tokens):
    kind = AutoModelForImageTextToText if "vision_config" in checkpoint.config else AutoModelForCausalLM
    logits = kind.from_pretrained(checkpoint.name, dtype=torch.float32)(tokens[None, :-1]).logits[0]
    return logits.log_softmax(-1).gather(1, tokens[1:, None])


@pytest.mark.parametrize(
    ("name", "length"), [(MODELS[0], 500), *(pytest.param(name, LENGTH, marks=pytest.mark.slow) for name in MODELS)]
)
def test_own_precision_matches_and_int8_costs_under_one_percent(name, length):
    checkpoint = Checkpoint.open(name)
    tokens = prose_tokens(checkpoint, length)
    expected = their_logprobs(checkpoint, tokens)
    error = (our_logprobs(checkpoint, tokens) - expected).abs().mean()
    rise = math.exp((expected - our_logprobs(checkpoint, tokens, quantization="int8")).mean()) - 1
    print(f"{name}: mean error {error:.4f} at its own precision; perplexity {rise:+.2%} in int8")
    assert error < 0.08
    assert rise < 0.01


@pytest.mark.slow
def test_an_int8_cache_costs_under_one_percent():
    checkpoint = Checkpoint.open("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokens = prose_tokens(checkpoint)
    loss = our_logprobs(checkpoint, tokens) - our_logprobs(checkpoint, tokens, kv_dtype="int8")
    print(f"perplexity {math.exp(loss.mean()) - 1:+.2%} with an int8 cache")
    assert loss.abs().mean() > 0
    assert math.exp(loss.mean()) < 1.01


@pytest.mark.parametrize(
    ("quantization", "least"), [pytest.param(None, 0.999, marks=pytest.mark.slow), ("int8", 0.995)]
)
@torch.no_grad()
def test_the_real_vision_tower_matches(quantization, least):
    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    coarse = torch.rand(1, 3, 20, 20, generator=torch.Generator().manual_seed(0))
    pixels = torch.nn.functional.interpolate(2 * coarse - 1, size=512, mode="bilinear")
    theirs = AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32).model
    expected = theirs.connector(theirs.vision_model(pixels).last_hidden_state)[0]
    encoding = Model(Checkpoint.open(name), EngineOptions(quantization=quantization)).encode({"pixels": pixels.numpy()})
    with pytest.raises(StopIteration) as finished:
        while True:
            next(encoding)
    got = finished.value.value
    assert torch.cosine_similarity(got, expected).mean() > least
