"""A replica: the same app that `treadle serve` runs alone, with its ASGI messages carried by Ray's calls."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack

from ray import serve
from ray.actor import ActorHandle
from ray.serve.handle import DeploymentHandle
from starlette.types import Message, Scope

from treadle.cluster.serve.store import RemoteDatabase
from treadle.cluster.sizing import ReplicaSizing
from treadle.server.app import create_app
from treadle.server.calls import Service
from treadle.server.http import logs
from treadle.server.registry.catalog import catalog
from treadle.server.registry.models import ModelRegistry
from treadle.server.running import lifespan, tune_process
from treadle.server.settings import ReplicaSettings
from treadle_types.errors import ServerError


class Replica:
    """The Ray Serve deployment that loads the models and runs the server's app."""

    async def __init__(  # type: ignore[misc]  # Ray Serve awaits it
        self, config: ReplicaSettings, sizing: ReplicaSizing, store: DeploymentHandle
    ) -> None:
        self._exit_stack, settings = AsyncExitStack(), config.server
        sizing.limit_threads()
        logs.start(config.log_level)
        models = ModelRegistry(catalog(config.models, config.load_options, settings), settings)
        service = Service(settings, models, RemoteDatabase(settings.data_folder, store))
        self._exit_stack.push_async_callback(models.close)
        models.preload()
        self._app, self._name = create_app(service), serve.get_replica_context().replica_id.unique_id.encode()
        await self._exit_stack.enter_async_context(lifespan(self._app))
        tune_process()

    async def stream(self, scope: Scope, body: bytes, inbox: ActorHandle = None) -> AsyncIterator[list[Message]]:
        """Run a request, and yield the app's ASGI messages in lists. An empty first list says that it has begun."""
        sent: asyncio.Queue[Message | None] = asyncio.Queue()
        unread: list[Message] = [{"type": "http.request", "body": body}] if inbox is None else []
        disconnected = asyncio.Event()

        async def receive() -> Message:
            if not unread and inbox is not None:
                unread.extend(reversed(await inbox.take.remote(scope["treadle.socket"])))
            if unread:
                return unread.pop()
            await disconnected.wait()
            return {"type": "http.disconnect"}

        async def send(message: Message) -> None:
            if "headers" in message:
                message["headers"] = [*message["headers"], (b"x-treadle-replica", self._name)]
            sent.put_nowait(message)

        task = asyncio.create_task(self._app(scope, receive, send))
        task.add_done_callback(lambda _: sent.put_nowait(None))
        try:
            yield []
            while not (task.done() and sent.empty()):
                ready = [await sent.get(), *(sent.get_nowait() for _ in range(sent.qsize()))]
                yield [message for message in ready if message]
            task.result()
        finally:
            disconnected.set()
            asyncio.get_running_loop().call_later(0.1, task.cancel)  # if it is not listening for that

    async def fetch(self, scope: Scope) -> tuple[Message, bytes]:
        """Run a request that has no body, and return its response's start message and body."""
        head, *rest = [message async for ready in self.stream(scope, b"") for message in ready]
        return head, b"".join(message.get("body", b"") for message in rest)

    async def check_health(self) -> None:
        """Ray Serve replaces a replica that fails this."""
        head, body = await self.fetch(
            {"type": "http", "method": "GET", "path": "/health", "query_string": b"", "headers": []}
        )
        if head["status"] != 200:
            raise ServerError(body.decode())

    async def __del__(self) -> None:  # Ray Serve awaits it, once the requests under way have ended
        await self._exit_stack.aclose()
