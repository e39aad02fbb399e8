"""Batches and their rows. A worker claims a row, and its result counts only while it still holds that claim.

A batch is open for as long as it has an `input`. Its `body` is what clients see, but for the status.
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
from treadle.server.store.files import File
from treadle.server.store.pages import PageQuery


@dataclass(frozen=True, slots=True)
class PendingRow:
    """A request in a batch's input file. It waits for a server that has its `model`, if it names one that any had."""

    custom_id: str
    start: int
    size: int
    model: str | None


@dataclass(frozen=True, slots=True)
class Claim:
    key: int
    batch: int
    owner: str
    input: int
    custom_id: str
    start: int
    size: int
    model: str | None


def create(
    db: Connection, owner: str, body: dict[str, Any], places: Sequence[PendingRow], output_seconds: int | None
) -> dict[str, Any]:
    """With no places, the batch has failed, and `body` says why."""
    status, now = "in_progress" if places else "failed", int(time.time())
    source = files.find(db, owner, body["input_file_id"]).key if places else None
    body = body | {"created_at": now, f"{status}_at": now}
    values = (body["id"], owner, status, source, output_seconds, compact(body))
    batch = db.execute("INSERT INTO batches VALUES (NULL, ?, ?, ?, ?, ?, ?)", values).lastrowid
    rows = ((batch, place.custom_id, place.start, place.size, place.model) for place in places)
    db.executemany("INSERT INTO batch_rows (batch, custom_id, start, size, model) VALUES (?, ?, ?, ?, ?)", rows)
    return body | {"status": status}


def find(db: Connection, owner: str, batch_id: str) -> dict[str, Any]:
    return _described(_find(db, owner, batch_id))


def listed(db: Connection, owner: str, page: PageQuery) -> dict[str, Any]:
    return page.listing([_described(row) for row in page.select(db, "batches", "TRUE", {"owner": owner})])


def cancel(db: Connection, owner: str, batch_id: str) -> dict[str, Any]:
    batch = _find(db, owner, batch_id)
    if batch["status"] == "in_progress":
        _move(db, batch, "cancelling")
    elif batch["status"] not in ("cancelling", "cancelled"):
        raise HttpError(409, f"the batch is {batch['status']}, and so cannot be cancelled", "batch_not_cancellable")
    return find(db, owner, batch_id)


def open_batches(db: Connection) -> list[dict[str, Any]]:
    return list(map(dict, db.execute("SELECT key, id, owner, status FROM batches WHERE input NOT NULL")))


def workers(db: Connection) -> list[str]:
    query = "SELECT DISTINCT worker FROM batch_rows WHERE succeeded IS NULL AND worker NOT NULL"
    return [row["worker"] for row in db.execute(query)]


def release(db: Connection, worker: str, but: Collection[int] = ()) -> None:
    query = "UPDATE batch_rows SET worker = NULL WHERE succeeded IS NULL AND worker = ?"
    db.execute(f"{query} AND key NOT IN (SELECT value FROM json_each(?))", (worker, compact(list(but))))


def claim(db: Connection, worker: str, models: Sequence[str], most: int) -> list[Claim]:
    """The oldest rows that nobody holds."""
    query = """
        SELECT r.key, batch, owner, input, custom_id, start, size, model
        FROM batch_rows r CROSS JOIN batches b ON b.key = batch
        WHERE succeeded IS NULL AND worker IS NULL AND status = 'in_progress'
        AND (model IS NULL OR model IN (SELECT value FROM json_each(?))) ORDER BY r.key LIMIT ?
    """
    claims = [Claim(*row) for row in db.execute(query, (json.dumps(models), most))]
    db.executemany("UPDATE batch_rows SET worker = ? WHERE key = ?", [(worker, row.key) for row in claims])
    return claims


def record(db: Connection, worker: str, row: Claim, succeeded: bool, result: str, usage: Mapping[str, Any]) -> None:
    batch = db.execute("SELECT * FROM batches WHERE key = ? AND status = 'in_progress'", (row.batch,)).fetchone()
    query = "UPDATE batch_rows SET succeeded = ?, result = ? WHERE key = ? AND worker = ? AND succeeded IS NULL"
    if not (batch and db.execute(query, (succeeded, result, row.key, worker)).rowcount):
        return
    body = json.loads(batch["body"])
    counts = body["request_counts"]
    counts["completed" if succeeded else "failed"] += 1
    body["usage"] = _sum(body["usage"], usage)
    done = counts["completed"] + counts["failed"] == counts["total"]
    _move(db, batch, "finalizing" if done else "in_progress", body)


def results(db: Connection, batch: int, succeeded: bool, after: int, most: int) -> list[dict[str, Any]]:
    """A row that never ran has no result, and is among those that did not succeed."""
    query = "SELECT key, custom_id, result FROM batch_rows WHERE batch = ? AND key > ? AND coalesce(succeeded, 0) = ?"
    return list(map(dict, db.execute(f"{query} ORDER BY key LIMIT ?", (batch, after, succeeded, most))))


def close(db: Connection, key: int, drafts: Iterable[tuple[str, File]]) -> None:
    """End a batch with its files, each under the field that names it. Of several workers, the first does so."""
    batch = db.execute("SELECT * FROM batches WHERE key = ? AND input NOT NULL", (key,)).fetchone()
    named = {}
    for field, file in drafts:
        if batch and file.size:
            named[field] = files.publish(db, file, batch["output_seconds"]).id
        else:
            files.delete(db, file)
    if batch:
        status = "cancelled" if batch["status"] == "cancelling" else "completed"
        _move(db, batch, status, json.loads(batch["body"]) | named)
        db.execute("UPDATE batches SET input = NULL WHERE key = ?", (key,))
        db.execute("DELETE FROM batch_rows WHERE batch = ?", (key,))
        files.sweep(db)


def _move(db: Connection, batch: Row, status: str, body: dict[str, Any] | None = None) -> None:
    body = body or json.loads(batch["body"])
    if status != batch["status"]:
        body[f"{status}_at"] = int(time.time())
    db.execute("UPDATE batches SET status = ?, body = ? WHERE key = ?", (status, compact(body), batch["key"]))


def _sum(first: Mapping[str, Any], second: Mapping[str, Any]) -> dict[str, Any]:
    return {name: _sum(n, second[name]) if isinstance(n, dict) else n + second[name] for name, n in first.items()}


def _find(db: Connection, owner: str, batch_id: str) -> Row:
    row: Row | None = db.execute("SELECT * FROM batches WHERE id = ? AND owner = ?", (batch_id, owner)).fetchone()
    if row is None:
        raise HttpError(404, f"there is no batch {batch_id!r:.100}", "batch_not_found", "batch_id")
    return row


def _described(row: Row) -> dict[str, Any]:
    return {**json.loads(row["body"]), "status": row["status"]}
