"""The app under uvicorn."""

import asyncio
import socket
from collections.abc import Mapping

import uvicorn

from treadle.core import Core
from treadle.server.app import create_app
from treadle.server.settings import Settings


class Server(uvicorn.Server):
    def __init__(self, cores: Mapping[str, Core], settings: Settings) -> None:
        config = uvicorn.Config(
            create_app(cores, settings),
            log_level="warning",
            access_log=False,
            lifespan="off",
            ws="none",
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=75,  # longer than clients keep theirs, so that they never write to a closing one
            timeout_graceful_shutdown=5,
        )
        super().__init__(config)
        self._cores = cores

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Closing the models first ends each open request with an error that its client can read."""
        for core in self._cores.values():
            await asyncio.to_thread(core.close)
        await super().shutdown(sockets)
