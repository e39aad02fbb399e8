"""A core whose model is in a running `treadle serve`."""

from __future__ import annotations

import logging
import threading
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import closing
from itertools import chain
from pathlib import Path
from typing import Any

from treadle.cores.reading.media_text import ReadRequest
from treadle.cores.remote.requests import AnyRequest, write_request
from treadle.cores.remote.transport import Transport
from treadle.cores.remote.wire import JOB_ROUTE, MODEL_ROUTE, READ_ROUTE, ModelCard, UpdateBatch
from treadle.types.job import Job, Update
from treadle_multimodal import MediaPolicy
from treadle_types.errors import ModelError, ServerError

CONNECTIONS = 256  # requests past this many wait here, as each takes a thread and a file descriptor


def open_remote(
    model: str, base_url: str, api_key: str | None = None, media_policy: MediaPolicy | None = None, **options: Any
) -> RemoteCore:
    """Ask a server for a model's card, and return a core that sends requests to it."""
    transport = Transport(base_url, api_key)
    try:
        (batch,) = transport.post(MODEL_ROUTE, {"model": model}, (), lambda disconnect: None)
        (card,) = batch.items
        assert isinstance(card, ModelCard)
        _check_options(card, options)
    except BaseException:
        transport.close()
        raise
    return RemoteCore(transport, {"model": model}, card, media_policy or MediaPolicy())


class RemoteCore:
    """Sends each request on a thread and a connection of its own. `target` names the model in every body."""

    def __init__(self, transport: Transport, target: Mapping[str, Any], card: ModelCard, policy: MediaPolicy) -> None:
        self.info, self.identity = card.info, card.identity
        self._transport, self._target, self.media_policy = transport, target, policy
        transcriber = card.transcriber
        self.transcriber = transcriber and RemoteCore(transport, {**target, "transcriber": True}, transcriber, policy)
        self._lock = threading.Lock()
        self._waiting: deque[tuple[AnyRequest, Job]] = deque()
        self._in_flight: set[Job] = set()
        self._thread_count = 0
        self._closed = False

    def submit(self, request: AnyRequest) -> Job:
        job = Job()
        job.translate = lambda batches: list(chain.from_iterable(batches))
        with self._lock:
            if self._closed:
                job.fail(ServerError("the model is closed"))
                return job
            self._in_flight.add(job)
            self._waiting.append((request, job))
            if self._thread_count < CONNECTIONS:
                threading.Thread(target=self._work, name="treadle-remote", daemon=True).start()
                self._thread_count += 1
        return job

    def submit_read(self, request: ReadRequest) -> Job:
        """The file goes to the server, whose reader and transcriber read it."""
        return self.submit(request)

    def sleep(self) -> None:
        self._transport.command("/sleep", self._target["model"])

    def wake(self) -> None:
        self._transport.command("/wake_up", self._target["model"])

    def close(self) -> None:
        """Calls under way end in an error. The server keeps its model."""
        with self._lock:
            self._closed = True
            in_flight = list(self._in_flight)
        for job in in_flight:
            job.fail(ServerError("the model is closed"))
            job.cancel()  # drops its connection
        if self.transcriber:
            self.transcriber.close()
        self._transport.close()

    def _work(self) -> None:
        while True:
            with self._lock:
                if not self._waiting:
                    self._thread_count -= 1
                    return
                request, job = self._waiting.popleft()
            try:
                if not job.cancelled:
                    self._run(request, job)
            except BaseException as error:  # raised again in the reader's thread
                job.fail(error)
            with self._lock:
                self._in_flight.remove(job)

    def _run(self, request: AnyRequest, job: Job) -> None:
        body, files = write_request(request, self.media_policy)
        route = READ_ROUTE if isinstance(request, ReadRequest) else JOB_ROUTE
        with closing(self._transport.post(route, {**self._target, **body}, files, job.on_cancel)) as batches:
            for batch in batches:
                for notice in _notices(batch):
                    logging.getLogger("treadle").warning("%s", notice)
                job.put(batch.items, last=batch.last)


def _notices(batch: UpdateBatch) -> Sequence[str]:
    ends = (item.end for item in batch.items if isinstance(item, Update) and item.index == 0 and item.end)
    return [notice for end in ends for notice in end.notices]


def _check_options(card: ModelCard, options: Mapping[str, Any]) -> None:
    """Raise `ModelError` for a loading keyword that differs from how the server loaded the model."""
    for name, wanted in options.items():
        if name == "reader" and wanted not in (None, "auto", "none") and Path(wanted).is_dir():
            wanted = str(Path(wanted).absolute())  # as the server names a folder
        actual = [getattr(card.info, name)] if hasattr(card.info, name) else []
        actual += [card.options[name]] if name in card.options else []
        if wanted not in (None, "auto") and wanted is not False and str(wanted) not in map(str, actual):
            loaded = f"{name}={actual[0]!r:.60}" if actual else f"no {name}"
            raise ModelError(
                f"{name}={wanted!r:.60} was asked for, but the server loaded {card.info.model} with {loaded}"
            )
