"""The size, depth and time limits on compiling a grammar."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from treadle_types.errors import SchemaError
from treadle_types.system.children import check_not_exiting
from treadle_types.system.settings import setting

_TIME_SLICE_S = 0.0005


@dataclass(frozen=True, slots=True)
class GrammarLimits:
    """The bytes of one schema, regex or grammar text, the levels of schemas within schemas, and the time to compile."""

    size: int = field(default_factory=lambda: setting("TREADLE_GRAMMAR_BYTES", 1 << 20))
    depth: int = field(default_factory=lambda: setting("TREADLE_GRAMMAR_DEPTH", 64))
    seconds: float = field(default_factory=lambda: setting("TREADLE_GRAMMAR_SECONDS", 10.0))

    def check_size(self, text: str, subject: str) -> None:
        if len(text) > self.size or len(text.encode(errors="replace")) > self.size:
            raise SchemaError(f"the {subject} is larger than the limit of {self.size:,} bytes")

    def too_slow(self) -> SchemaError:
        return SchemaError(f"the grammar did not compile within the limit of {self.seconds:g} s")


@dataclass(slots=True)
class CompileClock:
    """The deadline of one compilation, and when it must next release the GIL."""

    limits: GrammarLimits
    deadline: float
    slice_ends: float

    def left(self) -> float:
        return self.deadline - time.monotonic()


_clock: ContextVar[CompileClock | None] = ContextVar("clock", default=None)


@contextmanager
def compiling(limits: GrammarLimits) -> Iterator[CompileClock]:
    """Run under the time limit. An inner use shares the outer one's clock."""
    now = time.monotonic()
    clock = _clock.get() or CompileClock(limits, now + limits.seconds, now + 4 * _TIME_SLICE_S)
    token = _clock.set(clock)
    try:
        yield clock
    except RecursionError:
        raise SchemaError("the grammar is nested too deeply") from None
    finally:
        _clock.reset(token)


def tick() -> None:
    """Enforces the deadline and briefly releases the GIL. Call it in every loop whose length the grammar decides."""
    clock = _clock.get()
    if clock is not None and (now := time.monotonic()) > clock.slice_ends:
        if now > clock.deadline:
            raise clock.limits.too_slow()
        check_not_exiting()
        # The step loop would otherwise wait Python's whole 5 ms switch interval each time it needs the GIL back.
        time.sleep(1e-6)
        woke = time.monotonic()
        # A busy machine is slow to wake us, so the slice grows with the wait.
        clock.slice_ends = woke + max(_TIME_SLICE_S, min(3 * (woke - now), 10 * _TIME_SLICE_S))
