"""From a model's name to its GGUF file, on disk or on the hub."""

import logging
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from treadle_engine.weights import hub
from treadle_engine.weights.gguf.mmproj.finding import fetch_mmproj
from treadle_engine.weights.gguf.names import ambiguous, choose, matching, models_among, part_names, part_paths
from treadle_engine.weights.gguf.remote import Planner, check_before_download
from treadle_types.errors import ModelError

log = logging.getLogger("treadle")


def locate(name: str, revision: str | None, planner: Planner | None = None) -> Path | None:
    """The first part of the GGUF model that `name` stands for, downloaded if need be. None for any other model."""
    if file := local_file(name):
        if revision is not None:
            raise ModelError(f"revision applies to hub models, and {name} is on this machine")
        return file
    if not (name.startswith((".", "/", "~")) or os.path.exists(name)):  # noqa: PTH110 (Path's raises for a long name)
        repository, tag = split_name(name)
        if tag or not name.endswith(".gguf"):
            return _from_hub(name, repository, tag, revision, planner)
    if name.endswith(".gguf") and not Path(name).expanduser().is_dir():
        raise _no_file(name)
    return None


def split_name(name: str) -> tuple[str, str | None]:
    """The repository and the tag or file in `owner/repository:tag` or `owner/repository/file.gguf`."""
    if name.endswith(".gguf") and len(pieces := name.split("/", 2)) == 3 and ":" not in pieces[1]:
        return "/".join(pieces[:2]), pieces[2]
    repository, _, tag = name.partition(":")
    return repository, tag or None


def local_file(name: str) -> Path | None:
    """The first part, if `name` is a GGUF file, a folder of them, or `folder:tag`."""
    path, tag = Path(name).expanduser(), None
    if not path.exists() and ":" in name:
        name, _, tag = name.rpartition(":")
        path = Path(name).expanduser()
    if path.is_dir() and name:
        if not tag and any(path.glob("*.safetensors")):
            return None
        models = models_among(gguf_files(path))
        if not tag and not models:
            return None
        if not tag and len({model.title for model in models}) > 1:  # unlike a repository, a folder may hold anything
            raise ambiguous(models, models, name)
        path /= choose(models, tag or None, name).file
    elif tag or not (path.suffix == ".gguf" and path.is_file()):
        return None
    for part in (parts := part_paths(path)):
        if not part.is_file():
            raise ModelError(f"{name} lacks {part.name}; all parts of a GGUF model must be in one folder")
    return parts[0]


def gguf_files(folder: Path) -> list[str]:
    """Large models have a subfolder for each quantization."""
    return [file.relative_to(folder).as_posix() for pattern in ("*.gguf", "*/*.gguf") for file in folder.glob(pattern)]


def _from_hub(
    name: str, repository: str, tag: str | None, revision: str | None, planner: Planner | None
) -> Path | None:
    known, is_recent = hub.recall(name, revision)
    if not (known and known.suffix == ".gguf" and _is_intact(known)):
        if not tag and ((known and is_recent and known.is_dir()) or hub.has_safetensors(name, revision)):
            return None
        known = None
    elif is_recent:
        return known
    try:
        if known or any(_cached(repository, revision, tag)):
            hub.check_available(repository, revision)
        found = _fetch(repository, tag, revision, planner)
    except ModelError as error:
        is_unlisted = isinstance(error, hub.ListUnavailable)  # otherwise no other file may stand in for the default
        found = known or (next(_cached(repository, revision, tag), None) if is_unlisted else None)
        if found:
            log.warning("%s; using %s, which is already here", error, found.name)
        elif tag or not is_unlisted:  # otherwise it may be no GGUF model, and looking for its config.json will tell
            raise ModelError(str(error)) from error
    if found:
        hub.remember(name, revision, found)
    return found


def _fetch(repository: str, tag: str | None, revision: str | None, planner: Planner | None) -> Path | None:
    named_file = tag if tag and tag.endswith(".gguf") else None
    try:
        files = hub.list_files(repository, revision)
    except hub.ListUnavailable:
        if named_file:
            with suppress(ModelError):  # a mirror may give files and no list
                return _download(repository, revision, part_names(named_file))
        raise
    models = models_among(files)
    if not tag and (not models or any(file.endswith(".safetensors") and "/" not in file for file in files)):
        return None
    parts = part_names(named_file) if named_file and named_file in files else choose(models, tag, repository).parts
    check_before_download(repository, revision, parts, files, planner)
    first = _download(repository, revision, parts)
    fetch_mmproj(repository, first.parents[parts[0].count("/")].name, parts[0], files)
    return first


def _download(repository: str, revision: str | None, parts: list[str]) -> Path:
    paths = []
    for part in parts:
        if (path := hub.download_intact(repository, revision, part)) is None:
            raise _no_file(f"{repository}/{part}")
        revision = path.parents[part.count("/")].name  # all parts must be of one commit
        paths.append(path)
    return paths[0]


def _cached(repository: str, revision: str | None, tag: str | None) -> Iterator[Path]:
    """The models in the hub's cache that the name could stand for."""
    for folder in hub.cached_snapshots(repository, revision):
        models = [model for model in models_among(gguf_files(folder)) if _is_intact(folder / model.file)]
        if models and (tag is None or matching(models, tag)):
            with suppress(ModelError):
                yield folder / choose(models, tag, repository).file


def _is_intact(first: Path) -> bool:
    return all(map(hub.is_intact, part_paths(first)))


def _no_file(name: str) -> ModelError:
    return ModelError(f"no file {name}; give its path, or owner/repository/file.gguf on the hub")
