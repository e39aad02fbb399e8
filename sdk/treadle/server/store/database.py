"""The SQLite connection, its thread, and the tables."""

import asyncio
import sqlite3
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from fcntl import LOCK_EX, flock
from pathlib import Path
from sqlite3 import Connection
from typing import Concatenate, ParamSpec, TypeVar

from treadle.server.store import erasure
from treadle.server.store.workers import WorkerRegistry
from treadle_types.errors import ServerError

P = ParamSpec("P")
T = TypeVar("T")

VERSION = 2
BUSY_SECONDS = 30  # how long to wait for another process's transaction

# A `key` orders a table's rows and joins them; an `id` is what clients see. `body` and `result` are JSON.
_TABLES = """
CREATE TABLE files (
    key INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT NOT NULL UNIQUE, owner TEXT NOT NULL, name TEXT NOT NULL,
    purpose TEXT NOT NULL, size INTEGER NOT NULL, created_at INTEGER NOT NULL, expires_at INTEGER,
    whole INTEGER NOT NULL
);
CREATE TABLE chunks (
    file INTEGER NOT NULL REFERENCES files ON DELETE CASCADE, place INTEGER NOT NULL, data BLOB NOT NULL,
    PRIMARY KEY (file, place)
);
CREATE TABLE batches (
    key INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT NOT NULL UNIQUE, owner TEXT NOT NULL, status TEXT NOT NULL,
    input INTEGER REFERENCES files, output_seconds INTEGER, body TEXT NOT NULL
);
CREATE INDEX open_batches ON batches (input) WHERE input IS NOT NULL;
CREATE TABLE batch_rows (
    key INTEGER PRIMARY KEY AUTOINCREMENT, batch INTEGER NOT NULL REFERENCES batches, custom_id TEXT NOT NULL,
    start INTEGER NOT NULL, size INTEGER NOT NULL, model TEXT, worker TEXT, succeeded INTEGER, result TEXT
);
CREATE INDEX rows_of_batch ON batch_rows (batch);
CREATE INDEX unfinished_rows ON batch_rows (worker) WHERE succeeded IS NULL;
CREATE TABLE responses (
    key INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT NOT NULL UNIQUE, owner TEXT NOT NULL, expires_at INTEGER NOT NULL,
    body TEXT NOT NULL
);
CREATE INDEX responses_by_age ON responses (expires_at);
CREATE TABLE items (key INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT NOT NULL, owner TEXT NOT NULL, body TEXT NOT NULL);
CREATE INDEX items_by_id ON items (id);
CREATE TABLE response_items (
    response INTEGER NOT NULL REFERENCES responses ON DELETE CASCADE, place INTEGER NOT NULL,
    item INTEGER NOT NULL, is_output INTEGER NOT NULL, PRIMARY KEY (response, place)
) WITHOUT ROWID;
CREATE INDEX responses_of_item ON response_items (item);
CREATE TRIGGER drop_unused_item AFTER DELETE ON response_items
WHEN NOT EXISTS (SELECT 1 FROM response_items WHERE item = old.item)
BEGIN DELETE FROM items WHERE key = old.item; END;
"""
# What brings a store from each version to the next. Version 1 did not erase what it deleted, so a VACUUM is due.
_MIGRATIONS = (_TABLES, f"{erasure.TABLES} INSERT INTO erasure VALUES (1, 0);")


class Database:
    """The store's database, opened or created on first use.

    Each `work` function runs as one transaction on the database's thread. On a cluster it runs in another process,
    so the function, its arguments and its result must pickle.
    """

    def __init__(self, folder: Path) -> None:
        self.path = folder / "store.sqlite"
        self.workers = WorkerRegistry(folder / "workers")
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="treadle-store")
        self._connection: Connection | None = None
        self._log_has_deleted_rows = True  # an earlier process may have died before it emptied the log

    async def read(self, work: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Run `work(connection, ...)` in a read transaction."""
        return await self.transact("BEGIN", lambda db: work(db, *args, **kwargs))

    async def write(self, work: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Run `work(connection, ...)` in a write transaction, during which no other process writes."""
        return await self.transact("BEGIN IMMEDIATE", lambda db: work(db, *args, **kwargs))

    async def transact(self, begin: str, work: Callable[[Connection], T]) -> T:
        return await asyncio.wrap_future(self._thread.submit(self._run, begin, work))

    async def exists(self) -> bool:
        return self.path.exists()

    async def register_worker(self, worker: str) -> None:
        self.workers.register(worker)

    def _run(self, begin: str, work: Callable[[Connection], T]) -> T:
        try:
            if self._connection is None:
                self._connection = _connect(self.path)
                weakref.finalize(self, self._connection.close).atexit = False  # the thread may be using it then
            with self._connection as connection:
                connection.execute(begin)
                before = erasure.pending(connection)
                result = work(connection)
                has_deleted = erasure.pending(connection) > before
            self._erase(connection, has_deleted)
            return result
        except (sqlite3.Error, OSError) as error:
            raise ServerError(f"the server's store cannot be used: {getattr(error, 'strerror', error)}") from error

    def _erase(self, connection: Connection, has_deleted: bool) -> None:
        """Remove deleted rows from the disk. What fails is retried after each later transaction."""
        if erasure.vacuum_if_due(connection, self.path) or has_deleted:
            self._log_has_deleted_rows = True
        if self._log_has_deleted_rows:
            self._log_has_deleted_rows = not erasure.empty_log(connection, erasure.LOG_WAIT_MS if has_deleted else 0)


def _connect(path: Path) -> Connection:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)  # it holds prompts
    with ExitStack() as on_failure, path.with_suffix(".lock").open("w") as lock:
        flock(lock, LOCK_EX)  # SQLite does not wait for a process that is changing the journal's mode
        _make_private(path)
        connection = sqlite3.connect(path, BUSY_SECONDS, isolation_level=None, check_same_thread=False)
        on_failure.enter_context(closing(connection))
        (version,) = connection.execute("PRAGMA user_version").fetchone()
        if not 0 <= version <= VERSION:
            raise ServerError(f"the server's store is of version {version}, and this Treadle reads version {VERSION}")
        if version == 0:
            connection.executescript("PRAGMA auto_vacuum = FULL; PRAGMA journal_mode = WAL")
        if steps := "".join(_MIGRATIONS[version:]):
            connection.executescript(f"BEGIN IMMEDIATE; {steps} PRAGMA user_version = {VERSION}; COMMIT")
        # FAST leaves free pages alone, since they are cut off anyway. ON would need as much free disk as it deletes.
        connection.executescript("PRAGMA foreign_keys = ON; PRAGMA synchronous = NORMAL; PRAGMA secure_delete = FAST")
        connection.row_factory = sqlite3.Row
        on_failure.pop_all()
    return connection


def _make_private(path: Path) -> None:
    """Make the store's files private. SQLite gives the files that it creates later the database's mode."""
    with suppress(FileExistsError):
        path.touch(0o600, exist_ok=False)
    for suffix in (".sqlite", ".sqlite-wal", ".sqlite-shm", ".lock"):
        with suppress(FileNotFoundError, PermissionError):  # another user's file, or a disk that has no modes
            path.with_suffix(suffix).chmod(0o600)
