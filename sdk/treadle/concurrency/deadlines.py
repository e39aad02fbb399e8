"""`timeout=`: ends a flow that takes too long."""

import threading
import time
from numbers import Real
from typing import Any

from treadle.concurrency.flow import Flow, Item, Result, Wait, flat_map
from treadle_types.errors import RequestError, RequestTimeoutError


def check_timeout(timeout: Any) -> float | None:
    """Validate a `timeout` argument. Returns seconds, or None for no limit."""
    if timeout is None:
        return None
    is_number = isinstance(timeout, Real) and not isinstance(timeout, bool)
    if not (is_number and timeout > 0):
        raise RequestError(f"timeout must be a number of seconds above 0, not {timeout!r:.60}")
    return None if timeout > threading.TIMEOUT_MAX else float(timeout)


def with_timeout(flow: Flow[Item, Result], seconds: float | None) -> Flow[Item, Result]:
    """The same flow, which is closed and raises `RequestTimeoutError` if it waits past `seconds` from its start."""
    if seconds is None:
        return (yield from flow)
    deadline = time.monotonic() + seconds

    def limit_wait(item: Item | Wait) -> list[Item | Wait]:
        if not isinstance(item, Wait):
            return [item]
        if time.monotonic() < deadline:
            return [item.no_later_than(deadline)]
        status = f" ({item.status})" if item.status else ""
        raise RequestTimeoutError(f"the call did not finish within its timeout of {seconds:g} s{status}")

    return (yield from flat_map(flow, limit_wait))
