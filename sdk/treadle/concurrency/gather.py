"""Runs several flows at once, as one flow."""

import time
from collections.abc import Iterable
from contextlib import closing
from functools import partial

from treadle.concurrency.flow import Result, Task, Wait
from treadle.concurrency.mailbox import Mailbox


class TaskGroup:
    """Steps tasks side by side. A task's error is raised by the method that stepped it."""

    def __init__(self) -> None:
        self._waits: dict[Task[None], Wait] = {}  # of the running tasks, oldest first
        self._ready: Mailbox[Task[None] | None] = Mailbox()

    def __len__(self) -> int:
        return len(self._waits)

    def step(self, task: Task[None]) -> None:
        """Run a new or waiting task until its next wait or its end."""
        if wait := next(task, None):
            self._waits[task] = wait
            wait.subscribe(partial(self._ready.put, task))
        else:
            self._waits.pop(task, None)

    def step_ready(self) -> None:
        for task in filter(None, self._ready.drain()):
            self.step(task)

    def wait(self, status: str = "") -> Task[None]:
        """Wait until a task is ready or due, and step it. By default the status is that of the oldest task."""
        waits = list(self._waits.items())
        deadlines = [wait.wake_at for _, wait in waits if wait.wake_at is not None]
        status = status or (waits[0][1].status if waits else "")
        yield Wait(partial(self._ready.when_ready, each=True), status, min(deadlines, default=None))
        now = time.monotonic()
        due = [task for task, wait in waits if wait.wake_at is not None and wait.wake_at <= now]
        oldest = [task for task, _ in waits[:1]]  # stepping it renews the status
        for task in dict.fromkeys([*oldest, *due, *filter(None, self._ready.drain())]):
            self.step(task)

    def wake(self) -> None:
        """End the current or next `wait`, from any thread."""
        self._ready.put(None)

    def close(self) -> None:
        for task in self._waits:
            task.close()


def gather(flows: Iterable[Task[Result]], concurrency: int, unit: str) -> Task[list[Result]]:
    """The flows' results in order. The first error cancels the rest. `unit` names a flow in the status."""
    results: dict[int, Result] = {}

    def store(index: int, flow: Task[Result]) -> Task[None]:
        results[index] = yield from flow

    with closing(TaskGroup()) as running:
        for index, flow in enumerate(flows):
            running.step(store(index, flow))
            while len(running) >= concurrency:
                yield from running.wait(f"{unit} {len(results) + 1}")
        while running:
            yield from running.wait(f"{unit} {len(results) + 1}")
    return [results[index] for index in range(len(results))]
