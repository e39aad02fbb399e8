"""Finds a checkpoint on disk or on the Hugging Face hub."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from treadle_engine.weights import hub
from treadle_engine.weights.fingerprints import fingerprint
from treadle_types.errors import ModelError

WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"


class JsonSection:
    """One object of a checkpoint's config.json. A key that is absent or null takes the default."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.values = values

    def get(self, key: str, default: Any = None) -> Any:
        return default if self.values.get(key) is None else self.values[key]

    def section(self, key: str) -> Self:
        return type(self)(self._checked(key, {}, isinstance(self.get(key, {}), dict), "an object"))

    def _checked(self, key: str, default: Any, valid: bool, expected: str) -> Any:
        if not valid:
            raise ModelError(f"{key} in config.json must be {expected}, not {self.values.get(key)!r:.80}")
        return self.get(key, default)


@dataclass(frozen=True)
class Checkpoint:
    """A model's files: a folder, a hub snapshot or a GGUF file."""

    name: str
    folder: Path
    on_hub: bool = False
    gguf: Path | None = None  # the weights, if they are such a file; `folder` then holds what its header says

    @classmethod
    def open(cls, name: str | Path, revision: str | None = None, described_by: str = "config.json") -> Checkpoint:
        """Fetches all but the weights, so that an unsupported model is refused before they are downloaded."""
        folder = Path(name).expanduser()
        if folder.suffix == ".gguf" and not folder.is_dir():
            from treadle_engine.weights.gguf.header import unpack_header

            file = _gguf_file(str(name), revision)
            return cls(str(name), unpack_header(file), gguf=file)
        if folder.is_dir():
            if revision is not None:
                raise ModelError(f"revision applies to hub models, and {name} is a folder")
            checkpoint = cls(str(name), folder)
        elif folder.exists() or folder.is_absolute() or str(name).startswith("."):
            raise ModelError(f"{name} is not a folder; give a checkpoint's folder or its name on the hub")
        else:
            folder = hub.snapshot(str(name), revision, lambda new: cls(str(name), new, on_hub=True).weight_files())
            checkpoint = cls(str(name), folder, on_hub=True)
        if not checkpoint.json(described_by):
            raise ModelError(f"{name} has no {described_by}")
        return checkpoint

    @cached_property
    def config(self) -> dict[str, Any]:
        return self.json("config.json")

    def json(self, file: str) -> dict[str, Any]:
        """A JSON file of the checkpoint, or {} if there is none."""
        try:
            content = json.loads((self.folder / file).read_bytes())
        except FileNotFoundError:
            return {}
        except (OSError, ValueError, RecursionError) as error:
            raise ModelError(f"cannot read {file} of {self.name}: {error}") from error
        if not isinstance(content, dict):
            raise ModelError(f"{file} of {self.name} is not a JSON object")
        return content

    def file(self, relative: str) -> Path:
        """A file of the checkpoint, downloaded if need be."""
        if not self._has(relative):
            raise ModelError(f"{self.name} has no {relative}")
        return self.folder / relative

    def weight_files(self) -> list[Path]:
        """The files that hold the weights, downloaded if need be."""
        if self.gguf:
            return [self.gguf]
        shards = self.json(WEIGHTS_INDEX).get("weight_map", {"": WEIGHTS})
        if not isinstance(shards, dict) or any(Path(str(file)).name != file for file in shards.values()):
            raise ModelError(f"{WEIGHTS_INDEX} of {self.name} must map weights to files in its own folder")
        names = [WEIGHTS] if (self.folder / WEIGHTS).is_file() and WEIGHTS not in shards.values() else shards.values()
        missing = [name for name in sorted(set(names)) if not self._has(name)]
        if missing and WEIGHTS not in names and self._has(WEIGHTS):  # the index is left over from other weights
            return [self.folder / WEIGHTS]
        if missing:
            raise ModelError(f"{self.name} has no {missing[0]}; only safetensors weights are read")
        return [self.folder / name for name in sorted(set(names))]

    def fingerprints(self) -> list[str]:
        """A hash of each weight file as it now is on disk."""
        try:
            return [fingerprint(file) for file in self.weight_files()]
        except OSError as error:
            raise ModelError(f"cannot read the weights of {self.name}: {error}") from error

    def _has(self, relative: str) -> bool:
        path = self.folder / relative
        if self.on_hub and not hub.is_whole(path):
            hub.download(self.name, self.folder.name, relative, again=path.exists())
        return path.is_file()


def _gguf_file(name: str, revision: str | None) -> Path:
    """A path, or `owner/repository/file.gguf` on the hub."""
    path, parts = Path(name).expanduser(), name.split("/", 2)
    if path.is_file() and revision is not None:
        raise ModelError(f"revision applies to hub models, and {name} is a file")
    if not path.is_file() and len(parts) == 3 and not name.startswith((".", "/", "~")):
        path = hub.download("/".join(parts[:2]), revision, parts[2]) or path
        if path.is_file() and not hub.is_whole(path):
            hub.download("/".join(parts[:2]), revision, parts[2], again=True)
    if not path.is_file():
        raise ModelError(f"no file {name}; give its path, or owner/repository/file.gguf on the hub")
    return path
