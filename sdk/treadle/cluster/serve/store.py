"""The server's store on a cluster: one process has the database, and the replicas send it their transactions."""

import asyncio
from collections.abc import Callable
from pathlib import Path
from sqlite3 import Connection
from typing import Any, TypeVar

import ray
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from treadle.server.http.errors import HttpError
from treadle.server.store.database import BUSY_SECONDS, Database
from treadle_types.errors import ServerError

T = TypeVar("T")


class Store:
    """The Ray Serve deployment that holds the database."""

    def __init__(self, folder: Path) -> None:
        self._database = Database(folder)
        self._actors: dict[str, str] = {}  # the name of each batch worker's replica

    async def transact(self, begin: str, work: Callable[[Connection], Any]) -> tuple[Any, Any]:
        """Return the result, or an error's class and arguments. Ray would wrap a raised exception in its own."""
        try:
            return await self._database.transact(begin, work), None
        except HttpError as error:
            return None, (HttpError, error.status, str(error), error.code, error.param)
        except ServerError as error:
            return None, (ServerError, str(error))

    async def exists(self) -> bool:
        return await self._database.exists()

    async def register_worker(self, worker: str, actor: str) -> None:
        """Hold a batch worker's lock in this process, for as long as its replica's actor exists."""
        self._actors[worker] = actor
        await self._database.register_worker(worker)

    async def check_health(self) -> None:
        """Unregister the workers whose replicas have died. Ray Serve calls this every few seconds."""
        for worker, actor in list(self._actors.items()):
            try:
                await asyncio.to_thread(ray.get_actor, actor)
            except ValueError:
                del self._actors[worker]
                self._database.workers.unregister(worker)


class RemoteDatabase(Database):
    """A `Database` whose transactions run in the `Store` deployment."""

    def __init__(self, folder: Path, store: DeploymentHandle) -> None:
        super().__init__(folder)
        self._store, self._actor = store, ray.get_runtime_context().get_actor_name()

    async def transact(self, begin: str, work: Callable[[Connection], T]) -> T:
        result: T
        result, failure = await self._call("transact", begin, work)
        if failure:
            raise failure[0](*failure[1:])
        return result

    async def exists(self) -> bool:
        return bool(await self._call("exists"))

    async def register_worker(self, worker: str) -> None:
        await self._call("register_worker", worker, self._actor)

    async def _call(self, method: str, *arguments: Any) -> Any:
        try:
            async with asyncio.timeout(2 * BUSY_SECONDS):
                return await getattr(self._store, method).remote(*arguments)
        except (RayError, RayServeException, TimeoutError) as error:
            raise ServerError("the server's store cannot be reached; send the request again") from error
