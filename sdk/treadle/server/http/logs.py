"""The server's log: a JSON object a line, on standard error. No prompt, answer or media goes in it."""

import json
import logging
import os
import queue
import threading
from contextlib import suppress
from contextvars import ContextVar
from datetime import UTC, datetime

BACKLOG = 10_000  # lines; past it they are dropped, so that a log that nobody reads cannot stop the server

request_id: ContextVar[str | None] = ContextVar("request_id", default=None)


class JsonLog(logging.Handler):
    """Writes records from a thread of its own, so that logging never blocks a request."""

    def __init__(self, descriptor: int = 2) -> None:
        super().__init__()
        self._descriptor = descriptor
        self._lines: queue.Queue[bytes | None] = queue.Queue(BACKLOG)
        self._writer = threading.Thread(target=self._write, name="treadle-log", daemon=True)
        self._writer.start()

    def emit(self, record: logging.LogRecord) -> None:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
            "request_id": request_id.get(),
            **getattr(record, "fields", {}),
            "traceback": logging.Formatter().formatException(record.exc_info) if record.exc_info else None,
        }
        with suppress(queue.Full):
            self._lines.put_nowait(json.dumps({k: v for k, v in line.items() if v is not None}).encode() + b"\n")

    def close(self) -> None:
        with suppress(queue.Full):
            self._lines.put_nowait(None)
        self._writer.join(1)
        super().close()

    def _write(self) -> None:
        while line := self._lines.get():
            with suppress(OSError):  # a disk that is full now may have room for the next line
                while line:
                    line = line[os.write(self._descriptor, line) :]


def start(level: str) -> None:
    """Send Treadle's, uvicorn's and asyncio's logs to standard error as JSON."""
    handler = JsonLog()
    for name in ("treadle", "uvicorn", "asyncio"):
        logger = logging.getLogger(name)
        logger.handlers, logger.propagate = [handler], False
    logging.getLogger("treadle").setLevel(level.upper())
