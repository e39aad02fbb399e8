"""Cursor pagination for OpenAI's list routes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from sqlite3 import Connection, Row
from typing import Any

from treadle.server.http.errors import HttpError


@dataclass(frozen=True, slots=True)
class PageQuery:
    """A request for the `limit` objects that follow the id `after`."""

    after: str | None
    limit: int
    order: str = "desc"

    def select(self, db: Connection, table: str, condition: str, values: Mapping[str, Any]) -> list[Row]:
        """Fetch the page, and one more row if there is one. `values` must include `owner`."""
        comparison, direction = ("<", "DESC") if self.order == "desc" else (">", "ASC")
        if self.after is not None:
            last = db.execute(f"SELECT key FROM {table} WHERE id = ? AND owner = ?", (self.after, values["owner"]))
            if not (found := last.fetchone()):
                raise self.cursor_error()
            condition += f" AND key {comparison} {found['key']}"
        query = f"SELECT * FROM {table} WHERE owner = :owner AND {condition} ORDER BY key {direction}"
        return db.execute(f"{query} LIMIT {self.limit + 1}", values).fetchall()

    def cursor_error(self) -> HttpError:
        """The error for an `after` that is not in the list."""
        return HttpError(400, f"after names {self.after!r:.100}, which is not in this list", param="after")

    def listing(self, found: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        """Build the list object from what `select` found."""
        data = found[: self.limit]
        first, last = (data[0]["id"], data[-1]["id"]) if data else (None, None)
        return {"object": "list", "data": data, "first_id": first, "last_id": last, "has_more": len(found) > self.limit}
