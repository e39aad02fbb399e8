"""The engine beside transformers' `generate` and its continuous batching. Greedy, with no speculation."""

import random
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from queue import SimpleQueue
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from rig import MODELS, Rig
from transformers import AutoConfig, AutoModelForCausalLM, ContinuousBatchingConfig, GenerationConfig

from treadle_engine.generation.engine import Engine
from treadle_engine.options import EngineOptions
from treadle_engine.request import EngineOutput, EngineRequest, SamplingParams
from treadle_engine.runtime.memory import free_memory

REQUESTS, PROMPT, ANSWER = 256, 256, 128
QUANTIZATIONS = {"Qwen3-8B": ("int4", "fp8")}


def run(rig: Rig) -> None:
    print(f"\ntokens a second; a batch is {REQUESTS} prompts of about {PROMPT}, with answers of {ANSWER}")
    print(
        f"{'model':24}{'one stream':>12}{'of limit':>10}{'generate':>10}{'batch':>10}{'batching':>10}{'speed-up':>10}"
    )
    for name in MODELS:
        config = config_of(rig, name)
        with torch.device("meta"):
            shapes = {key: value.shape for key, value in AutoModelForCausalLM.from_config(config).named_parameters()}
        if 2.3 * sum(shape.numel() for shape in shapes.values()) > free_memory(rig.platform):
            print(f"{name:24}does not fit")
            continue
        try:
            stream, batch = their_speeds(rig, config)
        except Exception as error:
            print(f"{name:24}transformers failed: {error!r:.200}")
            stream = batch = float("nan")
        for quantization in (None, *QUANTIZATIONS.get(name, ())):
            rig.tidy()
            with random_engine(rig, config, shapes, quantization) as engine:
                alone, together = our_speeds(rig, engine)
                share = alone * engine.model.weights.bytes_per_token / rig.bandwidth
            figures = f"{alone:12.1f}{share:10.0%}{stream:10.1f}{together:10.0f}{batch:10.0f}{together / batch:9.2f}x"
            print(f"{name + ', ' + (quantization or rig.number):24}{figures}", flush=True)
        rig.tidy()


def config_of(rig: Rig, name: str) -> Any:
    width, layers, queries, keys, feed_forward = MODELS[name]
    sizes = {key: value if value is True else rig.size(value, 4) for key, value in feed_forward.items()}
    return AutoConfig.for_model(
        "qwen3_moe" if "num_experts" in sizes else "qwen3",
        vocab_size=rig.size(151_936),
        hidden_size=rig.size(width),
        num_hidden_layers=rig.size(layers),
        num_attention_heads=rig.size(queries, 2),
        num_key_value_heads=rig.size(keys),
        head_dim=rig.size(128, 16),
        max_position_embeddings=4096,
        **sizes | ({"moe_intermediate_size": 8} if rig.toy and "num_experts" in sizes else {}),
    )


def prompts(rig: Rig, vocabulary: int, count: int, seed: int) -> list[list[int]]:
    rng, mean = random.Random(seed), rig.size(PROMPT)
    return [rng.choices(range(vocabulary), k=rng.randint(mean // 2, 3 * mean // 2)) for _ in range(count)]


@contextmanager
def random_engine(rig: Rig, config: Any, shapes: dict[str, torch.Size], quantization: str | None) -> Iterator[Engine]:
    """Its weights are made on the card as they are read, in place of a file of up to 61 GB."""
    file = SimpleNamespace(
        keys=shapes.keys,
        get_slice=lambda name: SimpleNamespace(get_dtype=lambda: "BF16", get_shape=lambda: shapes[name]),
        get_tensor=lambda name: rig.random(*shapes[name]).mul_(0.02).add_(len(shapes[name]) == 1),
    )
    with (
        TemporaryDirectory() as folder,
        patch("treadle_engine.weights.safetensors.tensors.safe_open", lambda *_, **__: file),
    ):
        config.save_pretrained(folder)
        Path(folder, "model.safetensors").touch()
        with closing(Engine(folder, EngineOptions(quantization, backend="triton", speculation="off"))) as engine:
            yield engine


def our_speeds(rig: Rig, engine: Engine) -> tuple[float, float]:
    answer = rig.size(ANSWER, 3)

    def arrivals(count: int, seed: int) -> tuple[float, list[float]]:
        outputs: SimpleQueue[tuple[float, EngineOutput]] = SimpleQueue()
        sampling = SamplingParams(max_tokens=answer, temperature=0, ignore_eos=True)
        requests = [EngineRequest(prompt, sampling) for prompt in prompts(rig, engine.model.vocab_size, count, seed)]
        start, times = time.perf_counter(), []
        for request in requests:
            engine.submit(request, lambda output: outputs.put((time.perf_counter(), output)))
        while len(times) < count * answer:
            moment, output = outputs.get()
            if output.error:
                raise output.error
            times += [moment] * len(output.token_ids)
        return start, times

    arrivals(1, 0)
    (_, alone), (start, together) = arrivals(1, 1), arrivals(rig.size(REQUESTS), 2)
    return (answer - 1) / (alone[-1] - alone[0]), len(together) / (together[-1] - start)


def their_speeds(rig: Rig, config: Any) -> tuple[float, float]:
    with torch.device(rig.device):
        model = AutoModelForCausalLM.from_config(config, dtype=rig.dtype).eval()
    answer, prompt = rig.size(ANSWER, 3), torch.tensor(prompts(rig, config.vocab_size, 1, 1), device=rig.device)

    def seconds(tokens: int) -> float:
        start = time.perf_counter()
        model.generate(prompt, max_new_tokens=tokens, min_new_tokens=tokens, do_sample=False).cpu()
        return time.perf_counter() - start

    seconds(answer)
    stream = (answer - 1) / (seconds(answer) - seconds(1))
    settings = GenerationConfig(max_new_tokens=answer, do_sample=False, eos_token_id=-1, pad_token_id=0)
    batch = prompts(rig, config.vocab_size, rig.size(REQUESTS), 2)
    # Left to itself it takes nearly all memory, which on the CPU is the whole machine's.
    sizes = ContinuousBatchingConfig(num_blocks=16, max_batch_tokens=64) if rig.toy else None
    outputs = model.generate_batch(batch, settings, continuous_batching_config=sizes, progress_bar=False).values()
    tokens = sum(len(output.generated_tokens) for output in outputs)
    if tokens != len(batch) * answer:
        return stream, float("nan")  # it has logged why
    # From the first request's start, which leaves out its warm-up as ours is left out.
    return stream, tokens / (
        max(output.lifespan[1] for output in outputs) - min(output.lifespan[0] for output in outputs)
    )
