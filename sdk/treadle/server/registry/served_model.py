"""The state of one model on a server."""

import asyncio
import time
from dataclasses import dataclass, field
from typing import Any

from treadle.server.registry.catalog import ModelListing
from treadle.types.job import Core, Info


@dataclass(eq=False)
class ServedModel:
    """One model's state, whether it is loaded or not."""

    name: str
    listing: ModelListing
    core: Any = None
    info: Info | None = None  # known from its first load on
    initial_size: int = 0  # bytes just after its last load
    unreported_bytes: int = 0  # estimated bytes that the core does not report, such as a mapped table
    loading: asyncio.Task[None] | None = None
    waiting: set[asyncio.Future[None]] = field(default_factory=set)
    unloading: bool = False  # new requests must wait
    users: int = 0  # requests that hold it
    last_used: float = 0.0

    @property
    def engine(self) -> Any:
        """The engine of a loaded chat model, or None."""
        return getattr(self.core, "engine", None) if self.listing.kind == "chat" else None

    @property
    def asleep(self) -> bool:
        return bool(getattr(self.engine, "asleep", False))

    @property
    def size(self) -> int:
        """Bytes that count against the budget: weights, and the used part of the caches. Sleep does not lower it."""
        return 0 if self.core is None else max(self.initial_size, _memory_bytes(self.core) + self.unreported_bytes)

    def set_loaded(self, core: Core) -> None:
        self.core, self.info, self.last_used = core, core.info, time.monotonic()
        self.initial_size = max(self.listing.size, _memory_bytes(core))
        self.unreported_bytes = self.initial_size - _memory_bytes(core)


def served_model(name: str, model: ModelListing | Core) -> ServedModel:
    if isinstance(model, ModelListing):
        return ServedModel(name, model)
    return ServedModel(name, ModelListing(model.info.kind, lambda: model), model, model.info)


def _memory_bytes(core: Any) -> int:
    return int(getattr(core, "memory_bytes", 0))
