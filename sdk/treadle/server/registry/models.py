"""The served models: loaded when a request needs them, and unloaded, least recently used first, to stay in budget.

Everything here runs on the event loop, but for loading and closing themselves.
"""

import asyncio
import ctypes
import gc
import logging
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from treadle.server.http.errors import HttpError
from treadle.server.registry.catalog import Listing
from treadle.server.registry.metering import ServedCore
from treadle.server.registry.metrics import Metrics
from treadle.server.settings import Settings
from treadle.types.job import Core, Info, Kind
from treadle_types.errors import OverloadedError, ServerError, TreadleError

ROOM_SECONDS = 120.0  # how long a load waits for the requests of the models that it displaces

_CALLED = {"chat": "a chat model", "speech": "a speech model", "pooling": "an embedding, reranking or classifier model"}
_log = logging.getLogger("treadle.server")


@dataclass(eq=False)
class ServedModel:
    name: str
    listing: Listing
    core: Any = None
    info: Info | None = None  # known from its first load on
    fresh_size: int = 0  # what it took when it was last loaded
    uncounted: int = 0  # of its estimate, what the model does not count itself, such as a mapped table
    loading: asyncio.Task[None] | None = None
    waiting: set[asyncio.Future[None]] = field(default_factory=set)
    leaving: bool = False  # it is to be unloaded, and takes no new user
    users: int = 0
    used: float = 0.0

    @property
    def engine(self) -> Any:
        """A loaded chat model's, or None."""
        return getattr(self.core, "engine", None) if self.listing.kind == "chat" else None

    @property
    def asleep(self) -> bool:
        return bool(getattr(self.engine, "asleep", False))

    @property
    def size(self) -> int:
        """Weights, and as much of the caches as has been touched. A model that sleeps keeps its place."""
        return 0 if self.core is None else max(self.fresh_size, _memory_bytes(self.core) + self.uncounted)


class Models:
    def __init__(self, models: Mapping[str, Listing | Core], settings: Settings | None = None) -> None:
        self._settings = settings or Settings()
        self.entries = {name: entry_for(name, model) for name, model in models.items()}
        self.metrics = Metrics(self.entries.values())
        self._turn = asyncio.Lock()  # one load or unload at a time, in the order asked
        self._released = asyncio.Event()
        self._trimming: asyncio.Task[None] | None = None
        self._closed = False

    @property
    def names(self) -> list[str]:
        return list(self.entries)

    def resolve(self, name: Any, kind: Kind | None = None) -> str:
        """The served name for a request's `model` field, or a refusal. It loads nothing."""
        fitting = [entry.name for entry in self.entries.values() if kind in (None, entry.listing.kind)]
        if name is None and len(fitting) == 1:
            return fitting[0]
        if isinstance(name, str) and name not in self.entries:
            message = f"no model {name!r:.200}; this server has {', '.join(self.entries)}"
            raise HttpError(404, message, "model_not_found", "model")
        if kind and not fitting:
            raise HttpError(400, f"this needs {_CALLED[kind]}, and the server has none", param="model")
        if not isinstance(name, str):
            raise HttpError(400, f"model must be one of {', '.join(fitting)}", param="model")
        if name not in fitting:
            message = f"{name} is {_CALLED[self.entries[name].listing.kind]}; this needs {' or '.join(fitting)}"
            raise HttpError(400, message, param="model")
        return name

    @asynccontextmanager
    async def use(self, name: str, owner: str = "", priority: int = 0) -> AsyncIterator[ServedCore]:
        """The model, loaded if need be, and not unloaded within the block."""
        entry = self.entries[self.resolve(name)]
        if entry.core is None or entry.leaving:
            await self._wait_for(entry)
        else:
            entry.users += 1
        try:
            if entry.asleep:
                raise HttpError(503, f"{name} is asleep", "model_asleep", raised=ServerError)
            yield ServedCore(entry.core, self.metrics.of(name), self._settings, owner, priority)
        finally:
            self._release(entry)

    def preload(self) -> None:
        """Before serving, load in order each model that fits. It blocks, so that Ctrl-C can interrupt it."""
        for entry in self.entries.values():
            if entry.core is None and self._excess(entry.listing.size) <= 0:
                self._install(entry, entry.listing.load())

    async def close(self) -> None:
        self._closed = True
        self._released.set()
        async with self._turn:
            for entry in self.entries.values():
                if (core := entry.core) is not None:
                    entry.core = None
                    await asyncio.to_thread(core.close)

    def _release(self, entry: ServedModel) -> None:
        entry.users -= 1
        entry.used = time.monotonic()
        self._released.set()
        if self._excess() > 0 and self._trimming is None and not self._closed:
            self._trimming = asyncio.create_task(self._trim())

    async def _wait_for(self, entry: ServedModel) -> None:
        """Until the load makes the caller a user."""
        if len(entry.waiting) > (limit := self._settings.max_waiting):
            raise OverloadedError(f"too many requests are waiting for {entry.name} to load (max_waiting is {limit})")
        loaded: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        entry.waiting.add(loaded)
        entry.loading = entry.loading or asyncio.create_task(self._load(entry))
        try:
            await loaded
        except asyncio.CancelledError:
            if not loaded.cancelled() and not loaded.exception():
                self._release(entry)
            raise
        finally:
            entry.waiting.discard(loaded)

    async def _load(self, entry: ServedModel) -> None:
        async with self._turn:
            failure = None
            try:
                if entry.core is None and entry.waiting:
                    await self._make_room(entry)
                    self._install(entry, await self._open(entry))
            except Exception as error:
                failure = error
            entry.loading = None
            for waiter in (waiter for waiter in entry.waiting if not waiter.done()):
                if failure:
                    waiter.set_exception(failure)
                else:  # a user at once, or the next load could take the model away before it was used
                    entry.users += 1
                    waiter.set_result(None)

    async def _open(self, entry: ServedModel) -> Core:
        if self._closed:
            raise ServerError("the model is closed")
        try:
            return await asyncio.to_thread(entry.listing.load)
        except TreadleError as error:
            _log.error("a model did not load", extra={"fields": {"model": entry.name, "error": str(error)}})
            raise HttpError(500, str(error), "model_not_loaded", raised=type(error)) from None

    def _install(self, entry: ServedModel, core: Core) -> None:
        entry.core, entry.info, entry.used = core, core.info, time.monotonic()
        entry.fresh_size = max(entry.listing.size, _memory_bytes(core))
        entry.uncounted = entry.fresh_size - _memory_bytes(core)
        self.metrics.loads.labels(entry.name).inc()
        _log.info("loaded", extra={"fields": {"model": entry.name, "bytes": entry.size}})

    def _excess(self, more: int = 0) -> float:
        budget = self._settings.memory_budget
        return -1 if budget is None else sum(entry.size for entry in self.entries.values()) + more - budget

    def _next_to_go(self) -> list[ServedModel]:
        loaded = [entry for entry in self.entries.values() if entry.core is not None]
        return sorted(loaded, key=lambda entry: (entry.users > 0, entry.used))

    async def _make_room(self, needed: ServedModel) -> None:
        while self._excess(needed.fresh_size or needed.listing.size) > 0 and (loaded := self._next_to_go()):
            going = loaded[0]
            going.leaving = True
            try:
                async with asyncio.timeout(ROOM_SECONDS):
                    while going.users and not self._closed:
                        self._released.clear()
                        await self._released.wait()
                await self._unload(going)
            except TimeoutError:
                raise OverloadedError(
                    f"no room for {needed.name} in --memory-budget while {going.name} works"
                ) from None
            finally:
                going.leaving = False

    async def _trim(self) -> None:
        """Caches grow as they are used. Idle models give way, but for the one that was used last."""
        try:
            async with self._turn:
                while self._excess() > 0 and len(loaded := self._next_to_go()) > 1 and not loaded[0].users:
                    await self._unload(loaded[0])
        finally:
            self._trimming = None

    async def _unload(self, entry: ServedModel) -> None:
        cores, entry.core = [entry.core], None
        await asyncio.to_thread(_free, cores)
        _log.info("unloaded", extra={"fields": {"model": entry.name}})


def entry_for(name: str, model: Listing | Core) -> ServedModel:
    if isinstance(model, Listing):
        return ServedModel(name, model)
    return ServedModel(name, Listing(model.info.kind, lambda: model), model, model.info)


def _memory_bytes(core: Any) -> int:
    return int(getattr(core, "memory_bytes", 0))


def _free(cores: list[Core]) -> None:
    cores.pop().close()
    gc.collect()
    with suppress(AttributeError):  # glibc keeps freed memory unless it is asked
        ctypes.CDLL(None).malloc_trim(0)
