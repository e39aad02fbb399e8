"""The base of the cores that run a model in this process: admission, overload, identity and close."""

import json
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import cached_property, partial
from typing import Any, Generic, TypeVar

from treadle.types.job import Info, Job, ModelKind
from treadle_engine import BaseEngine
from treadle_multimodal import MediaPolicy
from treadle_types.errors import OverloadedError, ServerError

EngineT = TypeVar("EngineT", bound=BaseEngine)


class HostedJob(Job):
    """A job that leaves `in_flight` as it ends. It leaves first, so its reader can submit another at once."""

    def __init__(self, in_flight: set["HostedJob"]) -> None:
        super().__init__()
        self._in_flight = in_flight  # no lock guards leaving, because a finalizer may cancel a job
        self._work: Callable[[HostedJob], None] | None = None

    def run_on(self, pool: ThreadPoolExecutor, work: Callable[["HostedJob"], None]) -> None:
        """Queue `work(job)`. If the job is cancelled before its turn, the work and its request are dropped."""
        self._work = work
        pool.submit(self._run)

    def put(self, item: Any, last: bool = False, timed: bool = True) -> None:
        if last:
            self._in_flight.discard(self)
        super().put(item, last, timed)

    def fail(self, error: BaseException) -> None:
        self._in_flight.discard(self)
        super().fail(error)

    def cancel(self) -> None:
        self._in_flight.discard(self)
        self._work = None
        super().cancel()

    def _run(self) -> None:
        work, self._work = self._work, None
        try:
            if work and not self.cancelled:
                work(self)
        except BaseException as error:  # raised again in the thread that takes the job's items
            self.fail(error)


class Host(ABC, Generic[EngineT]):
    """A `Core` around an engine. Each kind of model implements the two abstract methods.

    A request is in flight from `submit` until its last item, its failure or its cancellation. Beyond
    `max_sequences + max_waiting` requests in flight, a new one fails with `OverloadedError`.
    """

    _STAT_FILES: tuple[str, ...] = ()  # those in the second line of `identity`, besides the weights

    def __init__(self, engine: EngineT, kind: ModelKind, media_policy: MediaPolicy | None, threads: int = 4) -> None:
        self.engine, self.media_policy = engine, media_policy or MediaPolicy()
        name, device = engine.checkpoint.name, engine.device
        self.info = Info(
            engine.backend_name, device, engine.quantization, engine.fallback, name, engine.max_context, None, kind
        )
        self._resources = ExitStack()  # closed with the core, last first
        self._resources.callback(engine.close)
        self._pool = self._new_pool(threads, kind)  # on which requests are prepared
        self._in_flight: set[HostedJob] = set()
        self._admission_lock = threading.Lock()
        self._closed = False
        self._files = _describe_files(engine, self._STAT_FILES)  # now, while the files are those loaded

    @abstractmethod
    def _start(self, request: Any, job: HostedJob) -> None:
        """Check a request, preprocess it, and give it to the engine. It may block; what it raises fails the job.

        Now or later, the job must get a last item or a failure, unless it is cancelled or the core is closed.
        """

    @abstractmethod
    def _identity_settings(self, line: int) -> list[Any]:
        """The options that change the model's answers, as JSON values, for that line of `identity`."""

    @cached_property
    def identity(self) -> str:
        """Names the model and its options. `map` stores replies under the first line, so its form must not change.

        A hub model is named by its commit, and a local one by hashes of its files. For a local one a second line gives
        the files' sizes and times instead: the first release stored replies under that, and `map` still reads them.
        """
        lines = (json.dumps([self._files[line], *self._identity_settings(line)]) for line in (0, -1))
        return "\n".join(dict.fromkeys(lines))

    @property
    def memory_bytes(self) -> int:
        return self.engine.memory_bytes

    def submit(self, request: Any) -> Job:
        return self._admit(self._pool_for(request), partial(self._start, request))

    def close(self) -> None:
        """Fail the requests in flight, and free the model. In a forked child it does nothing."""
        if not self.engine.process.is_current:
            return
        with self._admission_lock:
            self._closed = True
        for job in self._in_flight.copy():
            job.fail(ServerError("the model is closed"))
        self._resources.close()

    def _pool_for(self, request: Any) -> ThreadPoolExecutor:
        """The pool on which to call `_start`. It must not block."""
        return self._pool

    def _new_pool(self, threads: int, name: str) -> ThreadPoolExecutor:
        pool = ThreadPoolExecutor(threads, thread_name_prefix=f"treadle-{name}")
        self._resources.callback(pool.shutdown, wait=False, cancel_futures=True)
        return pool

    def _admit(self, pool: ThreadPoolExecutor, work: Callable[[HostedJob], None]) -> Job:
        """A job that runs `work` on the pool, or that has already failed if the core is closed or full."""
        self.engine.process.check()
        job, options = HostedJob(self._in_flight), self.engine.options
        with self._admission_lock:
            if self._closed or self.engine.closed:
                job.fail(ServerError("the model is closed"))
            elif len(self._in_flight) >= options.max_sequences + options.max_waiting:
                job.fail(OverloadedError(f"too many requests are waiting (max_waiting is {options.max_waiting})"))
            else:
                self._in_flight.add(job)
                job.run_on(pool, work)
        return job

    def _is_stopped(self, job: Job) -> bool:
        return job.cancelled or self._closed


def _describe_files(engine: BaseEngine, stat_files: tuple[str, ...]) -> tuple[Any, Any]:
    """The checkpoint's files as each line of `Host.identity` describes them."""
    checkpoint = engine.checkpoint
    if checkpoint.on_hub:
        commit = [checkpoint.name, checkpoint.folder.name]  # the folder is named after the commit
        return commit, commit
    files = [*checkpoint.weight_files(), *map(checkpoint.folder.joinpath, stat_files)]
    stats = [[file.name, file.stat().st_size, file.stat().st_mtime_ns] for file in files if file.exists()]
    return [engine.files.weights, engine.files.configs], stats
