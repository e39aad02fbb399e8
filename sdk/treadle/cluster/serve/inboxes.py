"""Queues websocket messages from clients until a replica takes them, since a Ray call streams only one way."""

import asyncio
from typing import Any

import ray
from starlette.types import Message


def start_inboxes() -> Any:
    """Start the queues as an actor on this machine, which ends with this process."""
    this_node = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
    return ray.remote(num_cpus=0, max_restarts=-1, max_concurrency=1 << 20, label_selector=this_node)(Inboxes).remote()


class Inboxes:
    """A queue of ASGI messages for each open websocket."""

    def __init__(self) -> None:
        self._queues: dict[str, asyncio.Queue[Message]] = {}

    async def open(self, socket: str) -> None:
        self._queues[socket] = asyncio.Queue()

    async def put(self, socket: str, message: Message) -> None:
        self._queues[socket].put_nowait(message)

    async def take(self, socket: str) -> list[Message]:
        queue = self._queues[socket]
        return [await queue.get(), *(queue.get_nowait() for _ in range(queue.qsize()))]

    async def close(self, socket: str) -> None:
        if queue := self._queues.pop(socket, None):
            queue.put_nowait({"type": "websocket.disconnect", "code": 1006})
