"""Stored files. Each is written in chunks, so as not to block other work, and is visible only once complete."""

import errno
import os
import shutil
import time
from collections.abc import AsyncIterable, AsyncIterator
from contextlib import suppress
from dataclasses import dataclass, replace
from sqlite3 import Connection, Row
from typing import Any

from treadle.server.encoding import new_id
from treadle.server.http.errors import HttpError
from treadle.server.store.database import Database
from treadle.server.store.pagination import PageQuery
from treadle_types.errors import ServerError

CHUNK = 256 << 10  # bytes in each chunk but a file's last; part of the stored format
KEPT_FREE = 16 << 20  # disk space that uploads must leave, since SQLite needs some even to delete
DAY = 24 * 60 * 60

_VISIBLE = "whole AND (expires_at IS NULL OR expires_at > :now)"


@dataclass(frozen=True, slots=True)
class StoredFile:
    key: int
    id: str
    name: str
    purpose: str
    size: int
    created_at: int
    expires_at: int | None

    @classmethod
    def of(cls, row: Row) -> "StoredFile":
        return cls(*(row[name] for name in cls.__dataclass_fields__))

    def to_json(self) -> dict[str, Any]:
        """The file as OpenAI's API describes it."""
        fields = {"id": self.id, "object": "file", "filename": self.name, "purpose": self.purpose, "bytes": self.size}
        return fields | {"created_at": self.created_at, "expires_at": self.expires_at, "status": "processed"}


async def create_draft(
    database: Database, owner: str, name: str, purpose: str, content: AsyncIterable[bytes]
) -> StoredFile:
    """Store a file that stays hidden until `publish`. If that never comes, `sweep` removes it."""
    file = await database.write(_begin, owner, name, purpose)
    buffer, size = bytearray(), 0
    try:
        async for piece in content:
            buffer += piece
            while len(buffer) >= CHUNK:
                await database.write(_append, file, size // CHUNK, buffer[:CHUNK])
                del buffer[:CHUNK]
                size += CHUNK
        await database.write(_append, file, size // CHUNK, buffer)
    except ServerError:  # or a file that filled the disk would keep it full for a day
        with suppress(ServerError):
            await database.write(delete, file)
        raise
    return replace(file, size=size + len(buffer))


def _begin(db: Connection, owner: str, name: str, purpose: str) -> StoredFile:
    now = int(time.time())
    values = (new_id("file-"), owner, name, purpose, now, now + DAY)
    return StoredFile.of(
        db.execute("INSERT INTO files VALUES (NULL, ?, ?, ?, ?, 0, ?, ?, 0) RETURNING *", values).fetchone()
    )


def _append(db: Connection, file: StoredFile, chunk_index: int, data: bytearray) -> None:
    if shutil.disk_usage(db.execute("PRAGMA database_list").fetchone()["file"]).free < KEPT_FREE:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    db.execute("INSERT INTO chunks VALUES (?, ?, ?)", (file.key, chunk_index, data))


def publish(db: Connection, file: StoredFile, seconds: int | None) -> StoredFile:
    """Make a draft visible. It expires after `seconds`, or never if that is None."""
    expires_at = seconds and file.created_at + seconds
    db.execute("UPDATE files SET whole = 1, size = ?, expires_at = ? WHERE key = ?", (file.size, expires_at, file.key))
    return replace(file, expires_at=expires_at)


def find(db: Connection, owner: str, file_id: str) -> StoredFile:
    query = f"SELECT * FROM files WHERE id = :id AND owner = :owner AND {_VISIBLE}"
    if not (row := db.execute(query, {"id": file_id, "owner": owner, "now": time.time()}).fetchone()):
        raise HttpError(404, f"there is no file {file_id!r:.100}", "file_not_found", "file_id")
    return StoredFile.of(row)


def list_files(db: Connection, owner: str, purpose: str | None, page: PageQuery) -> dict[str, Any]:
    values = {"owner": owner, "purpose": purpose, "now": time.time()}
    rows = page.select(db, "files", f"{_VISIBLE} AND (:purpose IS NULL OR purpose = :purpose)", values)
    return page.listing([StoredFile.of(row).to_json() for row in rows])


def read(db: Connection, key: int, start: int, size: int) -> bytes:
    query = "SELECT data FROM chunks WHERE file = ? AND place BETWEEN ? AND ? ORDER BY place"
    found = db.execute(query, (key, start // CHUNK, (start + size - 1) // CHUNK))
    data = b"".join(row["data"] for row in found)[start % CHUNK :][:size]
    if len(data) < size:
        raise HttpError(404, "the file was deleted while it was being read", "file_not_found")
    return data


async def chunks(database: Database, file: StoredFile) -> AsyncIterator[bytes]:
    for start in range(0, file.size, CHUNK):
        yield await database.read(read, file.key, start, min(CHUNK, file.size - start))


def delete(db: Connection, file: StoredFile) -> None:
    """Delete a file's content. Its row stays for a day, so that a client can still page through a list past it."""
    db.execute("UPDATE files SET expires_at = ?, name = '' WHERE key = ?", (int(time.time()), file.key))
    sweep(db)


def sweep(db: Connection) -> None:
    """Remove what has expired or was deleted, unless a batch is still reading it."""
    expired = (
        "SELECT key FROM files WHERE expires_at <= ? AND key NOT IN (SELECT input FROM batches WHERE input NOT NULL)"
    )
    db.execute(f"DELETE FROM chunks WHERE file IN ({expired})", (time.time(),))
    db.execute(f"DELETE FROM files WHERE key IN ({expired})", (time.time() - DAY,))
