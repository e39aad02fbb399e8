"""Runs the app under uvicorn, and shuts it down."""

import asyncio
import resource
import signal
import socket
import sys
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, AsyncExitStack, suppress
from types import FrameType

import uvicorn
from fastapi import FastAPI

from treadle.cores import Core
from treadle.server.app import create_app
from treadle.server.calls import Service
from treadle.server.registry.catalog import ModelListing
from treadle.server.registry.models import ModelRegistry
from treadle.server.settings import ServerSettings
from treadle.server.store.database import Database
from treadle_types.system.garbage import freeze_objects

MAX_SOCKET_MESSAGE = 16 << 20
# The model's thread needs the GIL a few times a step. At Python's own 5 ms, one large body would slow it tenfold.
SWITCH_SECONDS = 0.0005
OPEN_FILES = 65536  # each waiting request holds a socket


class Server(uvicorn.Server):
    """A uvicorn server that finishes its requests after SIGTERM."""

    def __init__(self, models: Mapping[str, ModelListing | Core], settings: ServerSettings) -> None:
        self.service = Service(settings, ModelRegistry(models, settings), Database(settings.data_folder))
        self.app = create_app(self.service)
        self.should_drain = False  # whether stopping waits for the requests under way
        self._lifespan = AsyncExitStack()
        config = uvicorn.Config(
            self.app,
            log_config=None,
            log_level="warning",
            access_log=False,
            lifespan="off",  # it is run here, so that background work ends before the models close
            http="h11",  # the other parser puts no limit on the size of headers
            ws_max_size=min(MAX_SOCKET_MESSAGE, settings.max_body),
            ws_per_message_deflate=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=75,  # longer than clients keep theirs, so that they never write to a closing one
            timeout_graceful_shutdown=5,
        )
        super().__init__(config)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await self._lifespan.enter_async_context(lifespan(self.app))
        await super().startup(sockets)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """SIGTERM drains. Ctrl-C, or a second signal, does not."""
        self.should_drain = sig == signal.SIGTERM and not self.should_exit
        if sig == signal.SIGTERM:
            self.should_exit = True
        else:
            super().handle_exit(sig, frame)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Drain, then close the models. The port stays open meanwhile, and answers new requests with 503."""
        service, loop = self.service, asyncio.get_running_loop()
        service.draining = True
        deadline = loop.time() + service.settings.drain_seconds
        await self._lifespan.aclose()
        while self.should_drain and service.calls and loop.time() < deadline:
            await asyncio.sleep(0.02)
        await service.models.close()  # each request that is left ends with an error that its client can read
        await super().shutdown(sockets)


def lifespan(app: FastAPI) -> AbstractAsyncContextManager[object]:
    """A context in which the app's background tasks run on the current loop."""
    # asyncio's own pool is so small that a few large bodies would keep a load waiting.
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(32, thread_name_prefix="treadle-server"))
    return app.router.lifespan_context(app)


def tune_process() -> None:
    """Tune garbage collection, thread switching and the open-file limit. Call it once the models are loaded."""
    freeze_objects()  # or each full collection would walk all of torch, between two tokens
    sys.setswitchinterval(SWITCH_SECONDS)
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        if 0 <= soft < OPEN_FILES:
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, OPEN_FILES) if hard >= 0 else OPEN_FILES, hard))
