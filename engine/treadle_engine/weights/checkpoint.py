"""Finds a checkpoint on disk or on the Hugging Face hub."""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from treadle_engine.weights import hub
from treadle_engine.weights.fingerprints import fingerprint
from treadle_engine.weights.gguf.locating import local_file, locate
from treadle_engine.weights.gguf.mmproj.finding import find_projector
from treadle_engine.weights.gguf.mmproj.header import Projector
from treadle_engine.weights.gguf.names import part_paths
from treadle_engine.weights.gguf.remote import Planner
from treadle_engine.weights.hub import PICKLED_WEIGHTS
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
    gguf: Path | None = None  # a GGUF model's file or first part; `folder` then holds what its header says
    projector: Projector | None = None  # a GGUF model's tower
    allows_pickle: bool = False  # whether PICKLED_WEIGHTS may stand in for safetensors, as for an EAGLE-3 head

    @classmethod
    def open(
        cls,
        name: str | Path,
        revision: str | None = None,
        described_by: str = "config.json",
        planner: Planner | None = None,
    ) -> Checkpoint:
        """Fetches all but the weights, so that an unsupported model is refused before they are downloaded.

        A GGUF model is described by its own file, so that is fetched, unless it cannot load as `planner` says.
        """
        folder = Path(name).expanduser()
        if described_by == "config.json" and (file := locate(str(name), revision, planner)):
            from treadle_engine.weights.gguf.header import unpack_header

            decoder = cls(str(name), unpack_header(file), gguf=file)
            return replace(decoder, projector=find_projector(file, decoder.config, not local_file(str(name))))
        if folder.is_dir():
            if revision is not None:
                raise ModelError(f"revision applies to hub models, and {name} is a folder")
            checkpoint = cls(str(name), folder)
        elif folder.exists() or folder.is_absolute() or str(name).startswith("."):
            raise ModelError(f"{name} is not a folder; give a checkpoint's folder or its name on the hub")
        else:
            folder = hub.snapshot(str(name), revision, lambda new: cls(str(name), new, on_hub=True).download_weights())
            checkpoint = cls(str(name), folder, on_hub=True)
        if not checkpoint.json(described_by):
            raise ModelError(f"{name} has no {described_by}")
        return checkpoint

    @cached_property
    def config(self) -> dict[str, Any]:
        return self.json("config.json")

    def json(self, file: str) -> dict[str, Any]:
        """A JSON file of the checkpoint, or {} if there is none."""
        if self.projector and file in self.projector.json_files:
            return self.projector.json_files[file]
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
            return part_paths(self.gguf) + ([self.projector.file] if self.projector else [])
        names = self._weight_names()
        if listed := self.pending_weights():
            hub.check_disk(self.name, listed)
        missing = [name for name in sorted(names) if not self._has(name)]
        if missing and WEIGHTS not in names and self._has(WEIGHTS):  # the index is left over from other weights
            return [self.folder / WEIGHTS]
        if missing and self.allows_pickle and self._has(PICKLED_WEIGHTS):
            return [self.folder / PICKLED_WEIGHTS]
        if missing:
            raise ModelError(f"{self.name} has no {missing[0]}; only safetensors weights are read")
        return [self.folder / name for name in sorted(names)]

    def download_weights(self) -> None:
        """Fetches the weights without reading them, so an EAGLE-3 head's may be a pickle."""
        replace(self, allows_pickle="draft_vocab_size" in self.config).weight_files()

    def pending_weights(self) -> list[hub.ListedFile]:
        """All weight files as the hub lists them, if any has yet to be downloaded and the hub gives a list."""
        if self.on_hub and not all((self.folder / name).exists() for name in self._weight_names()):
            with suppress(hub.ListUnavailable):
                files, names = hub.list_files(self.name, self.folder.name), self._weight_names()
                return [
                    files[name]._replace(is_cached=files[name].is_cached or (self.folder / name).exists())
                    for name in (names if files.keys() >= set(names) else files.keys() & {WEIGHTS})
                ]
        return []

    def fingerprints(self) -> list[str]:
        """A hash of each weight file as it now is on disk."""
        try:
            return [fingerprint(file) for file in self.weight_files()]
        except OSError as error:
            raise ModelError(f"cannot read the weights of {self.name}: {error}") from error

    def _weight_names(self) -> Collection[str]:
        has_pickle = self.allows_pickle and (self.folder / PICKLED_WEIGHTS).is_file()
        if has_pickle and not any(self.folder.glob("*.safetensors")):
            return {PICKLED_WEIGHTS}
        shards = self.json(WEIGHTS_INDEX).get("weight_map", {"": WEIGHTS})
        if not isinstance(shards, dict) or any(Path(str(file)).name != file for file in shards.values()):
            raise ModelError(f"{WEIGHTS_INDEX} of {self.name} must map weights to files in its own folder")
        if PICKLED_WEIGHTS in shards.values():
            raise ModelError(f"{WEIGHTS_INDEX} of {self.name} names {PICKLED_WEIGHTS}, and not a safetensors file")
        is_single = (self.folder / WEIGHTS).is_file() and WEIGHTS not in shards.values()
        return {WEIGHTS} if is_single else set(shards.values())

    def _has(self, relative: str) -> bool:
        path = self.folder / relative
        if self.on_hub and not hub.is_intact(path):
            hub.download(self.name, self.folder.name, relative, again=path.exists())
        return path.is_file()
