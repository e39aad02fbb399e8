"""Packed matrices and large tables on disk, one file each, mapped into memory.

A missing or damaged file is rebuilt.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import logging
import os
import shutil
import time
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from treadle_engine.weights.fingerprints import fingerprint
from treadle_engine.weights.packs.file import PackFile
from treadle_engine.weights.packs.prefetch import mapped
from treadle_types.system.paths import cache_folder

if TYPE_CHECKING:  # packs are listed without torch
    from torch import Tensor

FORMAT_VERSION = 3  # raise it with any change to the layout or to how weights are quantized
ABANDONED_SECONDS = 3600
ORPHANED_SECONDS = 7 * 24 * 3600
SOURCES = "sources.json"
log = logging.getLogger("treadle")


class PackStore:
    """The disk cache of one checkpoint's packed matrices, emptied when the checkpoint changes."""

    def __init__(self, sources: Sequence[Path], settings: str) -> None:
        """`settings` is whatever else decides what the sources' bytes mean."""
        self._sources = [str(file.resolve()) for file in sources]
        self._version = _digest(repr([*map(fingerprint, sources), settings]))
        self._writable = True
        self.fetched: list[PackFile] = []

    def fetch(self, key: str, size: int, pack: Callable[[], Tensor], sparse: bool = False) -> Tensor:
        """The `size` bytes stored under `key`, or else those that `pack` makes.

        If `sparse`, few of them will be read, and only those take memory.
        """
        self.fetched.append(file := PackFile(self._folder / _digest(key), size, sparse))
        stored = _read(file)
        if stored is not None:
            return stored
        data = pack()
        if self._writable:
            try:
                file.write(data.numpy().data)
                (self._folder.parent / SOURCES).write_text(json.dumps(self._sources))
            except OSError as error:
                self._writable = False
                log.warning("weights are not being cached in %s: %s", self._folder, error.strerror)
        stored = _read(file) if sparse else None
        return data if stored is None else stored

    @cached_property
    def _folder(self) -> Path:
        place = cache_folder() / f"packed-v{FORMAT_VERSION}" / _digest(repr(self._sources))
        with contextlib.suppress(OSError):
            os.utime(place)  # marks it as in use
        for other in place.glob("*/"):
            if other.name != self._version:  # packed from weights that have since been overwritten
                shutil.rmtree(other, ignore_errors=True)
        for partial in place.glob("*/*.partial"):  # left by a process that was killed
            with contextlib.suppress(OSError):
                if _age(partial) > ABANDONED_SECONDS:
                    partial.unlink()
        _remove_orphans()
        return place / self._version


def pack_sources() -> dict[Path, list[Path]]:
    """Each checkpoint's folder of packs, in any format, with the files that they were made from where that is known."""
    found: dict[Path, list[Path]] = {}
    for place in cache_folder().resolve().glob("packed-v*/*/"):
        found[place] = []
        with contextlib.suppress(OSError, ValueError, TypeError):
            found[place] = [Path(file) for file in json.loads((place / SOURCES).read_text())]
    return found


def _remove_orphans() -> None:
    """Deletes packs whose checkpoint is gone, after a week in case it is only unmounted."""
    for place, sources in pack_sources().items():
        with contextlib.suppress(OSError):
            if _age(place) > ORPHANED_SECONDS and not (sources and all(file.exists() for file in sources)):
                shutil.rmtree(place)


def _age(path: Path) -> float:
    return time.time() - path.stat().st_mtime


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def _read(file: PackFile) -> Tensor | None:
    import torch

    memory = mapped(file)
    return None if memory is None else torch.frombuffer(memory, dtype=torch.uint8, count=file.size)
