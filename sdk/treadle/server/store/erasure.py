"""Removes deleted rows from the store's files. SQLite leaves copies of them in three places:

- the row's own page, which `secure_delete` overwrites (`auto_vacuum` cuts free pages off the file);
- the write-ahead log, which is emptied after each transaction that deletes;
- now and then, unused space in a page from which the row was once moved, which only VACUUM rewrites.
"""

import shutil
import sqlite3
import time
from contextlib import suppress
from pathlib import Path
from sqlite3 import Connection

LOG_WAIT_MS = 2000  # for other processes' transactions, which keep the log from being emptied
VACUUM_BYTES_A_SECOND = 100_000  # a store is rewritten no more often than this rate allows: 100 MB every 17 minutes
MAX_VACUUM_BYTES = 1 << 30  # rewriting more would hold up the store's requests for too long

_EVENTS = ("DELETE ON responses", "DELETE ON chunks", "DELETE ON batch_rows", "UPDATE OF name ON files")
# `pending` counts the rows deleted since the last VACUUM.
TABLES = "CREATE TABLE erasure (pending INTEGER NOT NULL, vacuumed_at REAL NOT NULL);" + "".join(
    f"CREATE TRIGGER erased_{event.split()[-1]} AFTER {event} BEGIN UPDATE erasure SET pending = pending + 1; END;"
    for event in _EVENTS
)


def pending(db: Connection) -> int:
    """Count the rows deleted since the last VACUUM."""
    return int(db.execute("SELECT pending FROM erasure").fetchone()[0])


def empty_log(db: Connection, wait_ms: int) -> bool:
    """Truncate the write-ahead log. Returns false if another process's transaction, or a full disk, prevents it."""
    (usual_ms,) = db.execute("PRAGMA busy_timeout").fetchone()
    db.execute(f"PRAGMA busy_timeout = {wait_ms}")
    try:
        return not db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]
    except sqlite3.OperationalError:
        return False
    finally:
        db.execute(f"PRAGMA busy_timeout = {usual_ms}")


def vacuum_if_due(db: Connection, path: Path) -> bool:
    """Run VACUUM if one is due. Returns whether it was tried, after which the log must be emptied."""
    rows, vacuumed_at = db.execute("SELECT pending, vacuumed_at FROM erasure").fetchone()
    if not rows:
        return False
    size, now = path.stat().st_size, time.time()
    if now - vacuumed_at < size / VACUUM_BYTES_A_SECOND or size > MAX_VACUUM_BYTES:
        return False
    if shutil.disk_usage(path).free < 3 * size:  # it writes a temporary copy, and another to the log
        return False
    with suppress(sqlite3.OperationalError):
        # Of several processes, only the first changes the row.
        if db.execute("UPDATE erasure SET vacuumed_at = ? WHERE vacuumed_at = ?", (now, vacuumed_at)).rowcount:
            db.execute("VACUUM")
            db.execute("UPDATE erasure SET pending = max(pending - ?, 0)", (rows,))
    return True
