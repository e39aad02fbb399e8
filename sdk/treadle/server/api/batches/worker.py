"""Runs the stored batches. Each server process that shares a store has one worker, and they share out its rows.

Rows that were claimed by a worker that has died are claimed again at once, so a restart waits for no timeout and a slow
row is never taken away.
"""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Coroutine
from contextlib import suppress
from pathlib import Path
from sqlite3 import Connection
from typing import Any

from starlette.applications import Starlette

from treadle.server.api.batches import rows
from treadle.server.calls import Service
from treadle.server.encoding import new_id
from treadle.server.http.errors import HttpError
from treadle.server.store import batches, files, responses, workers
from treadle.server.store.batches import RowClaim

ROWS_AT_ONCE = 32
BYTES_AT_ONCE = 64 << 20  # of rows under way, past which no more are read
POLL_SECONDS = 1.0  # how soon another process's batch is noticed
PAUSE_AFTER_FAILURE = 10.0
SWEEP_SECONDS = 3600
RESULTS_A_READ = 16

_log = logging.getLogger("treadle.server")


class BatchWorker:
    """Claims rows of the open batches, sends them through the app, and writes each finished batch's files."""

    def __init__(self, app: Starlette) -> None:
        self._app = app
        self._service: Service = app.state.service
        self._database = self._service.database
        self._name = new_id("worker_")
        self._running: dict[RowClaim, asyncio.Task[None]] = {}
        self._closing: dict[int, asyncio.Task[None]] = {}
        self._bytes, self._bytes_freed = 0, asyncio.Event()
        self._sweep_at = 0.0
        self._woken = asyncio.Event()

    def wake(self) -> None:
        self._woken.set()

    async def run(self) -> None:
        try:
            while True:
                self._woken.clear()
                try:
                    if await self._database.exists():  # a server that stores nothing writes nothing
                        await self._step()
                except Exception as error:  # a full disk, say; what was claimed and not recorded runs again
                    _log.error("batches are held up", exc_info=error)
                    await asyncio.sleep(PAUSE_AFTER_FAILURE)
                with suppress(TimeoutError):
                    async with asyncio.timeout(POLL_SECONDS):
                        await self._woken.wait()
        finally:
            tasks = [*self._running.values(), *self._closing.values()]
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            self._database.workers.unregister(self._name)

    async def _step(self) -> None:
        """Forget finished tasks, close the batches that have ended, and claim more rows."""
        _reap(self._running)
        _reap(self._closing)
        if time.monotonic() >= self._sweep_at:
            self._sweep_at = time.monotonic() + SWEEP_SECONDS
            await self._database.write(files.sweep)
            await self._database.write(responses.sweep)
        opened = await self._database.read(batches.open_batches)
        in_progress = {batch["key"] for batch in opened if batch["status"] == "in_progress"}
        for claim, task in self._running.items():
            if claim.batch not in in_progress:
                task.cancel()
        for batch in opened:
            if batch["key"] not in in_progress and batch["key"] not in self._closing:
                self._closing[batch["key"]] = self._start(self._close(batch))
        if in_progress:
            await self._database.register_worker(self._name)
        if in_progress and len(self._running) < ROWS_AT_ONCE:
            running, models = [claim.key for claim in self._running], self._service.models.names
            for claim in await self._database.write(_claim, self._database.workers.folder, self._name, models, running):
                if claim not in self._running:  # a store that has started again may have taken this worker for dead
                    self._running[claim] = self._start(self._answer(claim))

    def _start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        task.add_done_callback(lambda _: self.wake())
        return task

    async def _answer(self, claim: RowClaim) -> None:
        """Run one row and store its result, once the rows under way leave enough memory for it."""
        while self._bytes and self._bytes + claim.size > BYTES_AT_ONCE:
            self._bytes_freed.clear()
            await self._bytes_freed.wait()
        self._bytes += claim.size
        try:
            data = await self._database.read(files.read, claim.input, claim.start, claim.size)
            row = await asyncio.to_thread(rows.read_row, data, self._service.settings)
            result = await rows.send(self._app, row, claim.model, claim.owner)
        except HttpError as refusal:  # the process that took the batch had other limits
            result = rows.failure(claim.custom_id, refusal.code, str(refusal))
        finally:
            self._bytes -= claim.size
            self._bytes_freed.set()
        outcome = not result["error"], rows.output_line(result), usage_of(result)
        await self._database.write(batches.record, self._name, claim, *outcome)

    async def _close(self, batch: dict[str, Any]) -> None:
        """Write a batch's output and error files, and end it."""
        drafts = []
        for kind in ("output", "error"):
            name, lines = f"{batch['id']}_{kind}.jsonl", self._lines(batch["key"], kind == "output")
            file = await files.create_draft(self._database, batch["owner"], name, "batch_output", lines)
            drafts.append((f"{kind}_file_id", file))
        await self._database.write(batches.close, batch["key"], drafts)

    async def _lines(self, batch: int, succeeded: bool) -> AsyncIterator[bytes]:
        after = 0
        while found := await self._database.read(batches.results, batch, succeeded, after, RESULTS_A_READ):
            after = found[-1]["key"]
            yield "".join(row["result"] or _never_ran(row["custom_id"]) for row in found).encode()


def _claim(db: Connection, lock_folder: Path, name: str, models: list[str], running: list[int]) -> list[RowClaim]:
    """In one transaction, release the claims of dead workers and claim rows for this one."""
    for worker in batches.workers(db):
        if worker == name:
            batches.release(db, worker, keep=running)
        elif not workers.is_alive(lock_folder, worker):
            batches.release(db, worker)
    return batches.claim(db, name, models, ROWS_AT_ONCE - len(running))


def usage_of(result: dict[str, Any]) -> dict[str, Any]:
    """A row's usage as a batch counts it, whichever names its endpoint has for the counts."""
    usage = (result.get("response") or {}).get("body", {}).get("usage") or {}
    total, output = usage.get("total_tokens", 0), usage.get("output_tokens", usage.get("completion_tokens", 0))
    of_input = usage.get("input_tokens_details") or usage.get("prompt_tokens_details") or {}
    of_output = usage.get("output_tokens_details") or usage.get("completion_tokens_details") or {}
    return {
        "input_tokens": total - output,
        "input_tokens_details": {"cached_tokens": of_input.get("cached_tokens", 0)},
        "output_tokens": output,
        "output_tokens_details": {"reasoning_tokens": of_output.get("reasoning_tokens", 0)},
        "total_tokens": total,
    }


def _never_ran(custom_id: str) -> str:
    return rows.output_line(
        rows.failure(custom_id, "batch_cancelled", "the batch was cancelled before this row was done")
    )


def _reap(tasks: dict[Any, asyncio.Task[None]]) -> None:
    """Forget the tasks that have ended, and raise a failure among them."""
    ended = [tasks.pop(key) for key, task in list(tasks.items()) if task.done()]
    for error in [task.exception() for task in ended if not task.cancelled()]:
        if error:
            raise error
