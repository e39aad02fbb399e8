"""Measures a loaded engine's speed, and the limits that this CPU sets on it."""

import random
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue

from treadle_engine.backends.cpu import choose_isa, native, thread_count
from treadle_engine.backends.host_memory import allocate_zeroed
from treadle_engine.generation.engine import Engine
from treadle_engine.request import EngineOutput, EngineRequest, SamplingParams

READ_BYTES = 1 << 30  # far more than any processor's cache
REPEATS = 3
PREFILL_TOKENS = 512


@dataclass(frozen=True, slots=True)
class HardwareLimits:
    """How fast this CPU reads memory and multiplies."""

    read: float  # bytes a second
    multiply: float  # operations a second, with weights and inputs in the first-level cache


@dataclass(frozen=True, slots=True)
class Speeds:
    """Tokens a second."""

    decode: float  # one stream
    prefill: float  # one long prompt
    batch: float  # 16 streams, once their prompts are read


def measure_limits(count_by_number: Mapping[str, int]) -> HardwareLimits:
    """Measure this CPU's memory bandwidth, and its arithmetic rate over so many weights of each native number."""
    seconds = sum(count / measure_multiply_limit(number) for number, count in count_by_number.items())
    return HardwareLimits(measure_read_limit(), sum(count_by_number.values()) / seconds)


def measure_read_limit() -> float:
    return _best_rate(partial(native.read_memory, choose_isa(), allocate_zeroed(READ_BYTES).fill_(1)))


def measure_multiply_limit(number: str) -> float:
    if number == "fine":  # the kernels have no probe for it, and it takes the same byte products
        number = "int8"
    return _best_rate(partial(native.multiply_in_cache, choose_isa(), native.Number[number]))


def _best_rate(work: Callable[[], float]) -> float:
    def rate() -> float:
        start = time.perf_counter()
        return work() / (time.perf_counter() - start)

    native.set_thread_count(thread_count())
    return max(rate() for _ in range(7))


def measure_speeds(engine: Engine) -> Speeds:
    rng, short, long = random.Random(0), min(32, engine.max_context // 2), min(PREFILL_TOKENS, engine.max_context - 1)

    def rate(streams: int, prompt: int, answer: int) -> float:
        """Return tokens a second: of prefill if `answer` is 1, and otherwise of decoding."""
        arrivals: SimpleQueue[tuple[float, EngineOutput]] = SimpleQueue()
        sampling = SamplingParams(max_tokens=answer, top_k=40, seed=0, ignore_eos=True)
        start = time.perf_counter()
        for _ in range(streams):
            request = EngineRequest(rng.choices(range(engine.model.vocab_size), k=prompt), sampling)
            engine.submit(request, lambda output: arrivals.put((time.perf_counter(), output)))
        times: list[float] = []
        ended = 0
        while ended < streams:
            moment, output = arrivals.get()
            if output.error:
                raise output.error
            times += [moment] * len(output.token_ids)
            ended += output.finish_reason is not None
        if answer == 1:
            return prompt / (times[-1] - start)
        return (len(times) - streams) / (times[-1] - times[streams - 1])

    rate(1, 1, 2)  # brings the weights into memory
    shapes = ((1, short, short), (1, long, 1), (16, min(8, short), short))
    return Speeds(*(statistics.median(rate(*shape) for _ in range(REPEATS)) for shape in shapes))
