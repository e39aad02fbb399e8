"""Batches and their rows. A worker claims a row, and its result counts only while it still holds that claim.

A batch is open for as long as it has an `input`. Its `body` is what clients see, apart from the status.
"""

import json
import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from sqlite3 import Connection, Row
from typing import Any

from treadle.server.encoding import compact
from treadle.server.http.errors import HttpError
from treadle.server.store import files
from treadle.server.store.files import StoredFile
from treadle.server.store.pagination import PageQuery


@dataclass(frozen=True, slots=True)
class PendingRow:
    """A request in a batch's input file. If `model` is set, only a server that has that model may claim it."""

    custom_id: str
    start: int
    size: int
    model: str | None


@dataclass(frozen=True, slots=True)
class RowClaim:
    """A row that one worker is running."""

    key: int
    batch: int
    owner: str
    input: int
    custom_id: str
    start: int
    size: int
    model: str | None


def create(
    db: Connection, owner: str, body: dict[str, Any], pending: Sequence[PendingRow], output_seconds: int | None
) -> dict[str, Any]:
    """Store a new batch. One with no rows is stored as failed, and `body` says why."""
    status, now = "in_progress" if pending else "failed", int(time.time())
    source = files.find(db, owner, body["input_file_id"]).key if pending else None
    body = body | {"created_at": now, f"{status}_at": now}
    values = (body["id"], owner, status, source, output_seconds, compact(body))
    batch = db.execute("INSERT INTO batches VALUES (NULL, ?, ?, ?, ?, ?, ?)", values).lastrowid
    rows = ((batch, row.custom_id, row.start, row.size, row.model) for row in pending)
    db.executemany("INSERT INTO batch_rows (batch, custom_id, start, size, model) VALUES (?, ?, ?, ?, ?)", rows)
    return body | {"status": status}


def find(db: Connection, owner: str, batch_id: str) -> dict[str, Any]:
    return _to_json(_find(db, owner, batch_id))


def list_batches(db: Connection, owner: str, page: PageQuery) -> dict[str, Any]:
    return page.listing([_to_json(row) for row in page.select(db, "batches", "TRUE", {"owner": owner})])


def cancel(db: Connection, owner: str, batch_id: str) -> dict[str, Any]:
    batch = _find(db, owner, batch_id)
    if batch["status"] == "in_progress":
        _set_status(db, batch, "cancelling")
    elif batch["status"] not in ("cancelling", "cancelled"):
        raise HttpError(409, f"the batch is {batch['status']}, and so cannot be cancelled", "batch_not_cancellable")
    return find(db, owner, batch_id)


def open_batches(db: Connection) -> list[dict[str, Any]]:
    return list(map(dict, db.execute("SELECT key, id, owner, status FROM batches WHERE input NOT NULL")))


def workers(db: Connection) -> list[str]:
    """List the workers that hold unfinished rows."""
    query = "SELECT DISTINCT worker FROM batch_rows WHERE succeeded IS NULL AND worker NOT NULL"
    return [row["worker"] for row in db.execute(query)]


def release(db: Connection, worker: str, keep: Collection[int] = ()) -> None:
    """Give up a worker's claims, except the rows whose keys are in `keep`."""
    query = "UPDATE batch_rows SET worker = NULL WHERE succeeded IS NULL AND worker = ?"
    db.execute(f"{query} AND key NOT IN (SELECT value FROM json_each(?))", (worker, compact(list(keep))))


def claim(db: Connection, worker: str, models: Sequence[str], limit: int) -> list[RowClaim]:
    """Claim the oldest unclaimed rows that these models can answer."""
    query = """
        SELECT r.key, batch, owner, input, custom_id, start, size, model
        FROM batch_rows r CROSS JOIN batches b ON b.key = batch
        WHERE succeeded IS NULL AND worker IS NULL AND status = 'in_progress'
        AND (model IS NULL OR model IN (SELECT value FROM json_each(?))) ORDER BY r.key LIMIT ?
    """
    claims = [RowClaim(*row) for row in db.execute(query, (json.dumps(models), limit))]
    db.executemany("UPDATE batch_rows SET worker = ? WHERE key = ?", [(worker, row.key) for row in claims])
    return claims


def record(db: Connection, worker: str, row: RowClaim, succeeded: bool, result: str, usage: Mapping[str, Any]) -> None:
    """Store a row's result and update its batch's counts, if the worker still holds the claim."""
    batch = db.execute("SELECT * FROM batches WHERE key = ? AND status = 'in_progress'", (row.batch,)).fetchone()
    query = "UPDATE batch_rows SET succeeded = ?, result = ? WHERE key = ? AND worker = ? AND succeeded IS NULL"
    if not (batch and db.execute(query, (succeeded, result, row.key, worker)).rowcount):
        return
    body = json.loads(batch["body"])
    counts = body["request_counts"]
    counts["completed" if succeeded else "failed"] += 1
    body["usage"] = _add_usage(body["usage"], usage)
    done = counts["completed"] + counts["failed"] == counts["total"]
    _set_status(db, batch, "finalizing" if done else "in_progress", body)


def results(db: Connection, batch: int, succeeded: bool, after: int, limit: int) -> list[dict[str, Any]]:
    """Read a page of the successful or the failed rows. A row that never ran counts as failed, with no result."""
    query = "SELECT key, custom_id, result FROM batch_rows WHERE batch = ? AND key > ? AND coalesce(succeeded, 0) = ?"
    return list(map(dict, db.execute(f"{query} ORDER BY key LIMIT ?", (batch, after, succeeded, limit))))


def close(db: Connection, key: int, drafts: Iterable[tuple[str, StoredFile]]) -> None:
    """End a batch, and publish its files under the given fields. If several workers try, only the first does."""
    batch = db.execute("SELECT * FROM batches WHERE key = ? AND input NOT NULL", (key,)).fetchone()
    file_ids = {}
    for field, file in drafts:
        if batch and file.size:
            file_ids[field] = files.publish(db, file, batch["output_seconds"]).id
        else:
            files.delete(db, file)
    if batch:
        status = "cancelled" if batch["status"] == "cancelling" else "completed"
        _set_status(db, batch, status, json.loads(batch["body"]) | file_ids)
        db.execute("UPDATE batches SET input = NULL WHERE key = ?", (key,))
        db.execute("DELETE FROM batch_rows WHERE batch = ?", (key,))
        files.sweep(db)


def _set_status(db: Connection, batch: Row, status: str, body: dict[str, Any] | None = None) -> None:
    body = body or json.loads(batch["body"])
    if status != batch["status"]:
        body[f"{status}_at"] = int(time.time())
    db.execute("UPDATE batches SET status = ?, body = ? WHERE key = ?", (status, compact(body), batch["key"]))


def _add_usage(first: Mapping[str, Any], second: Mapping[str, Any]) -> dict[str, Any]:
    return {name: _add_usage(n, second[name]) if isinstance(n, dict) else n + second[name] for name, n in first.items()}


def _find(db: Connection, owner: str, batch_id: str) -> Row:
    row: Row | None = db.execute("SELECT * FROM batches WHERE id = ? AND owner = ?", (batch_id, owner)).fetchone()
    if row is None:
        raise HttpError(404, f"there is no batch {batch_id!r:.100}", "batch_not_found", "batch_id")
    return row


def _to_json(row: Row) -> dict[str, Any]:
    return {**json.loads(row["body"]), "status": row["status"]}
