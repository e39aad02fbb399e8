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
from typing import Any
from unittest import mock

import yardstick

from treadle import LLM
from treadle.core.local import LocalCore
from treadle_engine.choice import Choice
from treadle_engine.engine import Engine
from treadle_engine.request import EngineOutput, EngineRequest

STREAMS = 16
PAIRS = 7


class OneStream:
    """Stands for the yardstick's HTTP client, and lets its requests through one at a time."""

    def __init__(self, llm: LLM) -> None:
        self._llm = llm
        self._turn = threading.Lock()

    def chat(self, note: str, system: str, response_format: dict[str, Any], **sampling: Any) -> yardstick.Reply:
        schema = response_format["json_schema"]["schema"]
        with self._turn:
            reply = self._llm.chat(note, system=system, schema=schema, thinking=False, retries=0, **sampling)
        return yardstick.Reply(reply.text, reply.usage.prompt_tokens, reply.usage.completion_tokens, 0, 0)


@contextlib.contextmanager
def no_forcing() -> Iterator[None]:
    """Every token is sampled under its mask. The grammar is still asked for forced tokens, so that cost counts."""
    ask = Choice._forced_tokens
    with mock.patch.object(Choice, "_forced_tokens", lambda choice: ask(choice)[:0]):
        yield


def report_extract(label: str, core: LocalCore, seed: int) -> tuple[float, list[EngineRequest]]:
    """Prints the workload's figures. Returns its forward passes a record, and its requests as the engine got them."""
    engine = core.engine
    before = engine.stats.forward_passes
    with mock.patch.object(engine, "submit", wraps=engine.submit) as submit:
        figures = yardstick.extract(OneStream(LLM(core)), random.Random(f"extract{seed}"))
    passes = (engine.stats.forward_passes - before) / submit.call_count
    print(
        f"{label}: {passes:.1f} forward passes a record, {figures['extract_whole']:.1%} whole, "
        f"{figures['extract_fields_right']:.1%} of fields right"
    )
    return passes, [call.args[0] for call in submit.call_args_list]


def run(engine: Engine, requests: list[EngineRequest]) -> tuple[float, list[int]]:
    """Seconds a token, with `STREAMS` requests at a time, and each request's tokens."""
    lengths = [0] * len(requests)
    ended = threading.Semaphore(0)
    errors = []

    def count(number: int, output: EngineOutput) -> None:
        lengths[number] += len(output.token_ids)
        if output.error:
            errors.append(output.error)
        if output.finish_reason or output.error:
            ended.release()

    start = time.perf_counter()
    for first in range(0, len(requests), STREAMS):
        wave = list(enumerate(requests))[first : first + STREAMS]
        for number, request in wave:
            engine.submit(request, lambda output, number=number: count(number, output))
        for _ in wave:
            ended.acquire()
    if errors:
        raise errors[0]
    return (time.perf_counter() - start) / sum(lengths), lengths


def report_token_cost(label: str, engine: Engine, constrained: list[EngineRequest]) -> None:
    """Each free request has the prompt and the length of a constrained one. Both find their prompts cached."""
    _, lengths = run(engine, constrained)
    free = [
        replace(request, grammar=None, sampling=replace(request.sampling, max_tokens=length, ignore_eos=True))
        for request, length in zip(constrained, lengths, strict=True)
    ]
    pairs = []
    for number in range(PAIRS):
        order = 1 if number % 2 else -1
        pairs.append([run(engine, requests)[0] for requests in (free, constrained)[::order]][::order])
    extra = sorted(bound / unbound - 1 for unbound, bound in pairs)
    free_us = statistics.median(unbound for unbound, _ in pairs) * 1e6
    print(
        f"{label}: a constrained token costs {statistics.median(extra):+.1%} against a free one's {free_us:.0f} us "
        f"at {STREAMS} streams (median of {PAIRS} pairs, from {extra[0]:+.1%} to {extra[-1]:+.1%})"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-m", "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--quantization", default="int8")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    with contextlib.closing(LocalCore(args.model, quantization=args.quantization)) as core:
        with no_forcing():
            sampled, requests = report_extract("without forcing", core, args.seed)
        forced, _ = report_extract("with forcing", core, args.seed)
        print(f"forcing cuts forward passes by {1 - forced / sampled:.1%}")
        with no_forcing():
            report_token_cost("without forcing", core.engine, requests)
        report_token_cost("with forcing", core.engine, requests)


if __name__ == "__main__":
    main()
