"""Stored responses. Each lists every item of its conversation, and shares those with the responses before it."""

import json
import time
from collections.abc import Sequence
from dataclasses import dataclass
from sqlite3 import Connection, Row
from typing import Any

from treadle.server.encoding import compact
from treadle.server.http.errors import HttpError

KEPT_SECONDS = 30 * 24 * 60 * 60


@dataclass(frozen=True, slots=True)
class Item:
    """One input or output item of a conversation."""

    body: dict[str, Any]
    key: int | None = None  # None until it is stored
    size: int = 0  # of its stored JSON
    values: int = 0  # JSON values in it, counted as `parse_json` does

    @classmethod
    def of(cls, row: Row) -> "Item":
        text = row["body"]
        return cls(json.loads(text), row["key"], len(text), sum(map(text.count, ",[{")))


def save(db: Connection, owner: str, response: dict[str, Any], inputs: Sequence[Item]) -> None:
    values = (response["id"], owner, int(time.time()) + KEPT_SECONDS, compact(response))
    saved = db.execute("INSERT INTO responses VALUES (NULL, ?, ?, ?, ?)", values).lastrowid
    for position, item in enumerate([*inputs, *map(Item, response["output"])]):
        key = item.key
        if not db.execute("SELECT 1 FROM items WHERE key = ?", (key,)).fetchone():  # new, or deleted since it was read
            columns = (item.body["id"], owner, compact(item.body))
            key = db.execute("INSERT INTO items VALUES (NULL, ?, ?, ?)", columns).lastrowid
        db.execute("INSERT INTO response_items VALUES (?, ?, ?, ?)", (saved, position, key, position >= len(inputs)))


def body(db: Connection, owner: str, response_id: str) -> str:
    return str(_find(db, owner, response_id)["body"])


def items(db: Connection, owner: str, response_id: str, *, with_output: bool) -> list[Item]:
    query = "SELECT key, body FROM response_items JOIN items ON key = item WHERE response = ? AND is_output <= ?"
    rows = db.execute(f"{query} ORDER BY place", (_find(db, owner, response_id)["key"], with_output))
    return list(map(Item.of, rows))


def opening(db: Connection, owner: str, response_id: str) -> list[dict[str, Any]]:
    """Read a response's conversation up to the first user message, which a cluster routes requests by."""
    query = "SELECT body FROM response_items JOIN items ON key = item WHERE response = ? ORDER BY place"
    found = []
    for row in db.execute(query, (_find(db, owner, response_id)["key"],)):
        found.append(json.loads(row["body"]))
        if found[-1].get("role") == "user":
            break
    return found


def item(db: Connection, owner: str, item_id: str) -> Item:
    query = "SELECT key, body FROM items WHERE id = ? AND owner = ? ORDER BY key DESC"
    if not (row := db.execute(query, (item_id, owner)).fetchone()):
        raise HttpError(404, f"there is no stored item {item_id!r:.100}", "item_not_found", "input")
    return Item.of(row)


def delete(db: Connection, owner: str, response_id: str) -> None:
    db.execute("DELETE FROM responses WHERE key = ?", (_find(db, owner, response_id)["key"],))


def sweep(db: Connection) -> None:
    db.execute("DELETE FROM responses WHERE expires_at <= ?", (time.time(),))


def _find(db: Connection, owner: str, response_id: str) -> Row:
    query = "SELECT * FROM responses WHERE id = ? AND owner = ? AND expires_at > ?"
    row: Row | None = db.execute(query, (response_id, owner, time.time())).fetchone()
    if row is None:
        raise HttpError(404, f"there is no stored response {response_id!r:.100}", "response_not_found")
    return row
