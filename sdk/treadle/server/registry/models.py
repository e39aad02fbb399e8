"""The served models: loaded when a request needs them, and unloaded, least recently used first, to stay in budget.

Everything here runs on the event loop, except loading and closing, which run on threads.
"""

import asyncio
import gc
import logging
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any

from treadle.server.http.errors import HttpError
from treadle.server.registry.catalog import ModelListing
from treadle.server.registry.metering import ServedCore
from treadle.server.registry.metrics import Metrics
from treadle.server.registry.served_model import ServedModel, served_model
from treadle.server.settings import ServerSettings
from treadle.types.job import Core, ModelKind
from treadle_types.errors import OverloadedError, ServerError, TreadleError
from treadle_types.system.freed_memory import release_freed_memory

EVICTION_WAIT_SECONDS = 120.0  # how long a load waits for the requests of the models that it evicts

_KIND_NAMES = {
    "chat": "a chat model",
    "speech": "a speech model",
    "pooling": "an embedding, reranking or classifier model",
}
_log = logging.getLogger("treadle.server")


class ModelRegistry:
    """The models of one server, by the names that clients give."""

    def __init__(self, models: Mapping[str, ModelListing | Core], settings: ServerSettings) -> None:
        self._settings = settings
        self.entries = {name: served_model(name, model) for name, model in models.items()}
        self.metrics = Metrics(self.entries.values())
        self._load_lock = asyncio.Lock()  # one load or unload at a time, in the order asked
        self._released = asyncio.Event()
        self._eviction_task: asyncio.Task[None] | None = None
        self._closed = False

    @property
    def names(self) -> list[str]:
        return list(self.entries)

    def resolve(self, name: Any, kind: ModelKind | None = None) -> str:
        """Check a request's `model` field, and return the served name or raise `HttpError`. It loads nothing."""
        candidates = [entry.name for entry in self.entries.values() if kind in (None, entry.listing.kind)]
        if name is None and len(candidates) == 1:
            return candidates[0]
        if isinstance(name, str) and name not in self.entries:
            message = f"no model {name!r:.200}; this server has {', '.join(self.entries)}"
            raise HttpError(404, message, "model_not_found", "model")
        if kind and not candidates:
            raise HttpError(400, f"this needs {_KIND_NAMES[kind]}, and the server has none", param="model")
        if not isinstance(name, str):
            raise HttpError(400, f"model must be one of {', '.join(candidates)}", param="model")
        if name not in candidates:
            message = f"{name} is {_KIND_NAMES[self.entries[name].listing.kind]}; this needs {' or '.join(candidates)}"
            raise HttpError(400, message, param="model")
        return name

    @asynccontextmanager
    async def use(self, name: str, owner: str = "", priority: int = 0) -> AsyncIterator[ServedCore]:
        """Load a model if need be, and keep it loaded within the block."""
        entry = self.entries[self.resolve(name)]
        if entry.core is None or entry.unloading:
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
            if entry.core is None and self._bytes_over_budget(entry.listing.size) <= 0:
                self._install(entry, entry.listing.load())

    async def close(self) -> None:
        self._closed = True
        self._released.set()
        async with self._load_lock:
            for entry in self.entries.values():
                if (core := entry.core) is not None:
                    entry.core = None
                    await asyncio.to_thread(core.close)

    def _release(self, entry: ServedModel) -> None:
        entry.users -= 1
        entry.last_used = time.monotonic()
        self._released.set()
        if self._bytes_over_budget() > 0 and self._eviction_task is None and not self._closed:
            self._eviction_task = asyncio.create_task(self._evict_idle())

    async def _wait_for(self, entry: ServedModel) -> None:
        """Wait for a model to load. On return, the caller is counted in `users`."""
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
        async with self._load_lock:
            failure = None
            try:
                if entry.core is None and entry.waiting:
                    await self._evict_for(entry)
                    self._install(entry, await self._open(entry))
            except Exception as error:
                failure = error
            entry.loading = None
            for waiter in (waiter for waiter in entry.waiting if not waiter.done()):
                if failure:
                    waiter.set_exception(failure)
                else:  # counted now, or the next load could evict the model before the waiter runs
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
        entry.set_loaded(core)
        self.metrics.loads.labels(entry.name).inc()
        _log.info("loaded", extra={"fields": {"model": entry.name, "bytes": entry.size}})

    def _bytes_over_budget(self, extra: int = 0) -> float:
        budget = self._settings.memory_budget
        return -1 if budget is None else sum(entry.size for entry in self.entries.values()) + extra - budget

    def _eviction_order(self) -> list[ServedModel]:
        loaded = [entry for entry in self.entries.values() if entry.core is not None]
        return sorted(loaded, key=lambda entry: (entry.users > 0, entry.last_used))

    async def _evict_for(self, needed: ServedModel) -> None:
        """Unload other models until this one fits, waiting for their requests to end."""
        size = needed.initial_size or needed.listing.size
        while self._bytes_over_budget(size) > 0 and (loaded := self._eviction_order()):
            victim = loaded[0]
            victim.unloading = True
            try:
                async with asyncio.timeout(EVICTION_WAIT_SECONDS):
                    while victim.users and not self._closed:
                        self._released.clear()
                        await self._released.wait()
                await self._unload(victim)
            except TimeoutError:
                raise OverloadedError(
                    f"no room for {needed.name} in --memory-budget while {victim.name} works"
                ) from None
            finally:
                victim.unloading = False

    async def _evict_idle(self) -> None:
        """Unload idle models once caches have grown past the budget. The most recently used one stays."""
        try:
            async with self._load_lock:
                while (
                    self._bytes_over_budget() > 0 and len(loaded := self._eviction_order()) > 1 and not loaded[0].users
                ):
                    await self._unload(loaded[0])
        finally:
            self._eviction_task = None

    async def _unload(self, entry: ServedModel) -> None:
        cores, entry.core = [entry.core], None
        await asyncio.to_thread(_free, cores)
        _log.info("unloaded", extra={"fields": {"model": entry.name}})


def _free(cores: list[Core]) -> None:
    cores.pop().close()
    gc.collect()
    release_freed_memory()
