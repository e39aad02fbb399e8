#!/usr/bin/env python3
"""What a grammar costs a token, and what forcing tokens saves, on the yardstick's extract workload."""

from __future__ import annotations

import argparse
import contextlib
import random
import statistics
import threading
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any
from unittest import mock

import yardstick

from treadle import LLM
from treadle.cores.chat.local import ChatCore
from treadle_engine.generation.choice import Choice
from treadle_engine.generation.engine import Engine
from treadle_engine.request import EngineOutput, EngineRequest

STREAMS = 16
PAIRS = 7


class OneStream:
    """Stands for the yardstick's HTTP client, and lets its requests through one at a time."""

    def __init__(self, llm: LLM, **overrides: Any) -> None:
        self._llm = llm
        self._overrides = overrides
        self._turn = threading.Lock()

    def chat(self, note: str, system: str, response_format: dict[str, Any], **sampling: Any) -> yardstick.Reply:
        schema, sampling = response_format["json_schema"]["schema"], sampling | self._overrides
        with self._turn:
            reply = self._llm.chat(note, system=system, schema=schema, thinking=False, retries=0, **sampling)
        return yardstick.Reply(reply.text, reply.usage.prompt_tokens, reply.usage.completion_tokens, 0, 0)


@contextlib.contextmanager
def no_forcing() -> Iterator[None]:
    """Every token is sampled under its mask. The grammar is still asked for forced tokens, so that cost counts."""
    ask = Choice._forced_tokens
    with mock.patch.object(Choice, "_forced_tokens", lambda choice: ask(choice)[:0]):
        yield


def extract(core: ChatCore, seed: str, **overrides: Any) -> tuple[dict[str, float], list[EngineRequest]]:
    """The workload's figures, and its requests as the engine got them."""
    with mock.patch.object(core.engine, "submit", wraps=core.engine.submit) as submit:
        figures = yardstick.extract(OneStream(LLM(core), **overrides), random.Random(f"extract{seed}"))
    return figures, [call.args[0] for call in submit.call_args_list]


def report_passes(label: str, core: ChatCore, seed: str) -> float:
    before = core.engine.stats.forward_passes
    figures, requests = extract(core, seed)
    passes = (core.engine.stats.forward_passes - before) / len(requests)
    print(
        f"{label}: {passes:.1f} forward passes a record, {figures['extract_whole']:.1%} whole, "
        f"{figures['extract_fields_right']:.1%} of fields right"
    )
    return passes


def run(engine: Engine, requests: list[EngineRequest]) -> tuple[float, list[int]]:
    """The seconds that the requests take together, and how many tokens each gets."""
    outputs: list[list[EngineOutput]] = [[] for _ in requests]
    ended = threading.Semaphore(0)

    def keep(own: list[EngineOutput], output: EngineOutput) -> None:
        own.append(output)
        if output.finish_reason or output.error:
            ended.release()

    start = time.perf_counter()
    for request, own in zip(requests, outputs, strict=True):
        engine.submit(request, partial(keep, own))
    for _ in requests:
        ended.acquire()
    seconds = time.perf_counter() - start
    for own in outputs:
        if own[-1].error:
            raise own[-1].error
    return seconds, [sum(len(output.token_ids) for output in own) for own in outputs]


def time_pair(core: ChatCore, seed: str) -> tuple[float, float]:
    """Seconds a token, constrained and free, on records that the grammar has not met, with the prompts cached.

    Each free request has the prompt and the length of a constrained one.
    """

    def changed(request: EngineRequest, **sampling: Any) -> EngineRequest:
        return replace(request, sampling=replace(request.sampling, **sampling))

    _, requests = extract(core, seed, max_tokens=1)
    constrained = free = tokens = 0.0
    for first in range(0, len(requests), STREAMS):
        wave = requests[first : first + STREAMS]
        seconds, lengths = run(core.engine, [changed(request, max_tokens=128) for request in wave])
        twins = [
            changed(replace(request, grammar=None), max_tokens=length, ignore_eos=True)
            for request, length in zip(wave, lengths, strict=True)
        ]
        constrained += seconds
        free += run(core.engine, twins)[0]
        tokens += sum(lengths)
    return constrained / tokens, free / tokens


def report_token_cost(core: ChatCore, seed: str) -> None:
    pairs = [time_pair(core, f"{seed}/{number}") for number in range(PAIRS)]
    extra = sorted(constrained / free - 1 for constrained, free in pairs)
    free_us = statistics.median(free for _, free in pairs) * 1e6
    print(
        f"at {STREAMS} streams, with no forcing, a constrained token costs {statistics.median(extra):+.1%} against a "
        f"free one's {free_us:.0f} us (median of {PAIRS} pairs, from {extra[0]:+.1%} to {extra[-1]:+.1%})"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-m", "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--quantization", default="int8")
    parser.add_argument("--seed", default="0")
    args = parser.parse_args()
    with contextlib.closing(ChatCore(args.model, quantization=args.quantization, speculation="off")) as core:
        with no_forcing():
            sampled = report_passes("without forcing", core, args.seed)
        forced = report_passes("with forcing", core, args.seed)
        print(f"forcing cuts forward passes by {1 - forced / sampled:.1%}")
        with no_forcing():
            report_token_cost(core, args.seed)


if __name__ == "__main__":
    main()
