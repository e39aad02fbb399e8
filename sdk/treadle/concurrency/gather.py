"""Runs several flows at once, as one flow."""

import time
from collections.abc import Generator, Iterable
from functools import partial
from itertools import islice

from treadle.concurrency.flow import Result, Wait
from treadle.concurrency.mailbox import Mailbox


def gather(
    flows: Iterable[Generator[Wait, None, Result]], concurrency: int, unit: str
) -> Generator[Wait, None, list[Result]]:
    """The flows' results in order. The first error cancels the rest. `unit` names a flow in the status."""
    pending, ready = enumerate(flows), Mailbox[int]()
    running: dict[int, Generator[Wait, None, Result]] = {}
    deadlines: dict[int, float] = {}
    results: dict[int, Result] = {}
    try:
        while True:
            started = dict(islice(pending, concurrency - len(running)))
            running |= started
            if not running:
                return [results[index] for index in range(len(results))]
            if not started:
                status = f"{unit} {len(results) + 1}"
                yield Wait(partial(ready.when_ready, each=True), status, min(deadlines.values(), default=None))
            due = [index for index, moment in deadlines.items() if moment <= time.monotonic()]
            for index in sorted({*started, *ready.drain(), *due} & running.keys()):
                deadlines.pop(index, None)
                try:
                    wait = next(running[index])
                except StopIteration as stop:
                    results[index] = stop.value
                    del running[index]
                    continue
                wait.subscribe(partial(ready.put, index))
                if wait.wake_at is not None:
                    deadlines[index] = wait.wake_at
    finally:
        for flow in running.values():
            flow.close()
