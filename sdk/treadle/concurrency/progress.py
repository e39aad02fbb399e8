"""Progress of a long call: a status line on a terminal, or periodic lines in the log."""

import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

from treadle.concurrency.flow import Flow, Item, Result, Wait, flat_map

REFRESH_SECONDS = 1.0
SECONDS_BEFORE_STATUS_LINE = 3.0
SECONDS_BETWEEN_LOG_LINES = 10.0

log = logging.getLogger("treadle.progress")


def with_progress(
    flow: Flow[Item, Result], name: str, *, on_terminal: bool = True, streams_text: bool = False
) -> Flow[Item, Result]:
    """The same flow, whose status is shown under `name`.

    The line is on the terminal only while the main thread waits, so it never mixes with what the caller prints.
    With `streams_text` it is not drawn after the first item, since the caller may have left a line unfinished.
    """
    started = last_logged = time.monotonic()
    may_draw = on_terminal and threading.current_thread() is threading.main_thread()

    def show(wait: Wait, item_count: int) -> AbstractContextManager[Any]:
        nonlocal last_logged
        now = time.monotonic()
        if now - started < SECONDS_BEFORE_STATUS_LINE:
            return nullcontext()
        line = f"{name}: {wait.status or 'working'} [{clock(now - started)}]"
        if may_draw and not wait.shares_terminal and not (streams_text and item_count) and _is_terminal():
            return _status_line(line)
        if now - last_logged >= SECONDS_BETWEEN_LOG_LINES and not (streams_text and item_count):
            last_logged = now
            log.info("%s", line)
        return nullcontext()

    return (yield from _with_refresh(flow, show))


def with_listener(flow: Flow[Item, Result], listener: Callable[[str], object]) -> Flow[Item, Result]:
    """The same flow, which gives its status to `listener` at least once a second."""
    return _with_refresh(flow, lambda wait, item_count: nullcontext(listener(wait.status)))


def with_status(flow: Flow[Item, Result], describe: Callable[[Item | None], str]) -> Flow[Item, Result]:
    """The same flow, whose status is `describe` of the last item that it gave."""
    last: Item | None = None

    def add_status(item: Item | Wait) -> list[Item | Wait]:
        nonlocal last
        if isinstance(item, Wait):
            return [replace(item, status=describe(last))]
        last = item
        return [item]

    return flat_map(flow, add_status)


def clock(seconds: float) -> str:
    """Seconds as "1:05"."""
    minutes, rest = divmod(int(seconds), 60)
    return f"{minutes}:{rest:02}"


def _with_refresh(
    flow: Flow[Item, Result], show: Callable[[Wait, int], AbstractContextManager[Any]]
) -> Flow[Item, Result]:
    """Wakes the flow every second for a fresh status. `show` gets each wait and the number of items before it."""
    item_count = 0

    def show_wait(item: Item | Wait) -> Iterator[Item | Wait]:
        nonlocal item_count
        if isinstance(item, Wait):
            with show(item, item_count):
                yield item.no_later_than(time.monotonic() + REFRESH_SECONDS)
        else:
            item_count += 1
            yield item

    return flat_map(flow, show_wait)


def _is_terminal() -> bool:
    return sys.stderr is not None and sys.stderr.isatty()


@contextmanager
def _status_line(line: str) -> Iterator[None]:
    from tqdm import tqdm  # it keeps the line clear of other bars, and obeys TQDM_DISABLE

    with tqdm(desc=line, bar_format="{desc}", leave=False):
        yield
