"""Tells whether a file has changed, without reading it at every start."""

import hashlib
import json
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from treadle_engine.progress import progress_bar
from treadle_types.system.paths import cache_folder

CHUNK_BYTES = 1 << 20
_SHA256 = re.compile("[0-9a-f]{64}")

_known: dict[tuple[Path, "FileStamp"], str] = {}  # for a process whose cache folder cannot be written


class FileStamp(NamedTuple):
    """File metadata that differs after any write. Copying tools can set mtime, but not ctime."""

    size: int
    modified: int
    changed: int
    inode: int

    @classmethod
    def of(cls, status: os.stat_result) -> "FileStamp":
        return cls(status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)


def fingerprint(file: Path) -> str:
    """A hash of the contents, which is computed again only when the stamp changes."""
    real, stamp = file.resolve(), FileStamp.of(file.stat())
    record = _record(real)
    with suppress(OSError, ValueError):
        recorded_stamp, found = json.loads(record.read_bytes())
        if recorded_stamp == list(stamp):
            return str(found)
    if (real, stamp) not in _known:
        _known[real, stamp] = _hash(real, hashlib.sha256() if published_sha256(file) else xxhash.xxh3_128())
    try:
        record.parent.mkdir(parents=True, exist_ok=True)
        record.write_text(json.dumps([stamp, _known[real, stamp]]))  # if cut short it is no JSON, and so is ignored
    except OSError:
        with suppress(OSError):
            record.unlink()
    return _known[real, stamp]


def recorded_fingerprint(file: Path) -> str | None:
    """The hash that a file last had, which it may have no more. Nothing is computed."""
    with suppress(OSError, ValueError):
        _, found = json.loads(_record(file.resolve()).read_bytes())
        return str(found)
    return None


def published_sha256(file: Path) -> str | None:
    """The hash that the hub gave for a large file, which its cache keeps as the name that the file links to."""
    with suppress(OSError):
        target = file.readlink()
        if target.parent.name == "blobs" and _SHA256.fullmatch(target.name):
            return target.name
    return None


def _record(real: Path) -> Path:
    return cache_folder() / "fingerprints-v1" / hashlib.sha256(bytes(real)).hexdigest()[:32]


def _hash(file: Path, digest: Any) -> str:
    with file.open("rb") as opened, progress_bar("Checking weights", file.stat().st_size, "B") as bar:
        while chunk := opened.read(CHUNK_BYTES):
            digest.update(chunk)
            bar.update(len(chunk))
    return str(digest.hexdigest())
