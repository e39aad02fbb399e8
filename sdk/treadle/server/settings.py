"""The server's settings. The defaults trust no client."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from treadle_multimodal import MediaPolicy
from treadle_types.system.paths import cache_folder


@dataclass(frozen=True, slots=True, kw_only=True)
class ServerSettings:
    """The settings of one server, which `flags.serving` builds from the flags of `treadle serve`."""

    keys: Sequence[str] = field(default=(), repr=False)  # the API keys; each has its own caches
    host: str = "127.0.0.1"  # the address or name that the server was told to listen on
    origins: frozenset[str] = frozenset()  # other sites whose web pages may call the server
    adapters: Mapping[str, str] = field(default_factory=dict)  # from the name that requests give to its source
    max_body: int = 384 << 20
    max_nesting: int = 256
    max_inputs: int = 2048  # texts in one request to a pooling model
    max_waiting: int = 4096  # requests waiting for a model to load; each model limits its own queue
    media: MediaPolicy = field(default=MediaPolicy(files=False, private_hosts=frozenset()))
    data_folder: Path = field(default_factory=lambda: cache_folder() / "server")  # files, batches, stored responses
    memory_budget: int | None = None
    drain_seconds: float = 30
    stuck_seconds: float = 120
    allow_profile: bool = False
    allow_sleep: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class ReplicaSettings:
    """What each replica on Ray Serve runs, and how many there are."""

    server: ServerSettings
    models: Sequence[str]
    load_options: Mapping[str, Any]
    log_level: str
    min_replicas: int
    max_replicas: int
    cpus: float | None  # for each replica; None is an even share
    gpus: float | None  # for each replica; None is as many as the model needs
