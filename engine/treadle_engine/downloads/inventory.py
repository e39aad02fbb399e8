"""Lists and removes what models take on disk: their files in the hub's cache, and what Treadle made from them."""

import shutil
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from treadle_engine.weights import hub
from treadle_engine.weights.fingerprints import recorded_fingerprint
from treadle_engine.weights.gguf.locating import gguf_files, local_file, split_name
from treadle_engine.weights.gguf.names import GgufModel, label, matching, models_among
from treadle_engine.weights.packs.prefetch import remove_stale_listings
from treadle_engine.weights.store import pack_sources
from treadle_types.errors import ModelError
from treadle_types.system.paths import cache_folder


@dataclass(frozen=True)
class StoredModel:
    """A repository in the hub's cache, or a user's own folder or file of which only the packed cache counts."""

    name: str
    downloaded_bytes: int
    packed_bytes: int
    tags: list[str] = field(default_factory=list)  # of the GGUF models that are here

    @property
    def bytes(self) -> int:
        return self.downloaded_bytes + self.packed_bytes


@dataclass(frozen=True)
class RemovalPlan:
    """What removing a model would delete. Nothing is deleted until `execute`."""

    made: list[Path]  # Treadle's own folders: packed weights and unpacked GGUF headers
    repository: Path | None = None  # its folder in the hub's cache, if it was downloaded
    downloaded_bytes: int = 0
    delete_download: Callable[[], None] = lambda: None

    @property
    def packed_bytes(self) -> int:
        return _folder_size(self.made)

    def execute(self) -> None:
        self.delete_download()
        for folder in self.made:
            shutil.rmtree(folder)
        remove_stale_listings()


def stored_models() -> list[StoredModel]:
    """Every model that takes room, by name."""
    models, packs = [], pack_sources()
    unclaimed = dict(packs)
    for name, folder in _repositories().items():
        files, ggufs = _files(folder), _gguf_models(folder)
        own_packs = [pack for pack, sources in packs.items() if _made_from(sources, files, folder)]
        unclaimed = {pack: sources for pack, sources in unclaimed.items() if pack not in own_packs}
        tags = list(dict.fromkeys(label(model, ggufs) for model in ggufs))
        models.append(StoredModel(name, _size(files), _folder_size([*own_packs, *_headers(files)]), tags))
    names = {pack: _local_name(pack, sources) for pack, sources in unclaimed.items()}
    for name in set(names.values()):
        own_packs = [pack for pack in names if names[pack] == name]
        headers = _headers(file for pack in own_packs for file in packs[pack])
        models.append(StoredModel(name, 0, _folder_size([*own_packs, *headers])))
    return sorted(models, key=lambda model: model.name.lower())


def plan_removal(name: str) -> RemovalPlan:
    """Finds a model's downloads and packed caches, or raises `ModelError`. A user's own files are never among them."""
    repository, tag = split_name(name)
    repositories = _repositories()
    if repository in repositories and not Path(repository).exists():  # a folder comes first, as it does in a load
        return _download_removal(repository, tag, repositories)
    return _local_removal(name, repositories)


def _download_removal(repository: str, tag: str | None, repositories: dict[str, Path]) -> RemovalPlan:
    from huggingface_hub import DeleteCacheStrategy  # it also frees files that repositories share, with the last one

    folder, no_files = repositories[repository], frozenset[Path]()
    models, links = _gguf_models(folder), set(folder.glob("snapshots/*/**/*"))
    chosen = matching(models, tag) if tag else models
    if tag and not chosen:
        stored_labels = ", ".join(label(model, models) for model in models) or "no GGUF model"
        raise ModelError(f"{tag!r:.80} of {repository} is not on disk; it has {stored_labels}")
    if chosen == models:
        files, strategy = _files(folder), DeleteCacheStrategy(0, no_files, no_files, frozenset([folder]), no_files)
    else:
        snapshots, parts = list(folder.glob("snapshots/*/")), [part for model in chosen for part in model.parts]
        removed_links = links & {snapshot / part for snapshot in snapshots for part in parts}
        blobs = _blobs(folder, removed_links) - _blobs(folder, links - removed_links)
        files = {link.resolve() for link in removed_links} - {link.resolve() for link in links - removed_links}
        strategy = DeleteCacheStrategy(0, blobs, no_files, no_files, no_files, frozenset(removed_links))
    others = [_files(other) for other in repositories.values() if other != folder]
    packs = [
        pack
        for pack, sources in pack_sources().items()
        if _made_from(sources, files, folder if chosen == models else None)
        and not any(_made_from(sources, other) for other in others)
    ]
    folders = [*packs, *_headers(files.difference(*others))]
    if chosen == models and folder.is_symlink():  # to a folder that the user keeps elsewhere
        return RemovalPlan(folders, folder, 0, folder.unlink)

    def delete_download() -> None:
        replace(strategy, cache_dir=hub.hub_cache()).execute()
        if left := [path for path in (*strategy.repos, *strategy.blobs) if path.exists()]:
            raise ModelError(f"cannot delete {left[0]}")

    return RemovalPlan(folders, folder, _size(files), delete_download)


def _local_removal(name: str, repositories: dict[str, Path]) -> RemovalPlan:
    path = Path(name).expanduser()
    with suppress(ModelError):
        path = path if path.is_dir() else local_file(name) or path
    real, downloads = path.resolve(), [_files(folder) for folder in repositories.values()]
    packs = {
        pack: sources
        for pack, sources in pack_sources().items()
        if name and real in (pack, *sources, *(source.parent for source in sources))
        if not any(_made_from(sources, files) for files in downloads)
    }
    if not packs:
        description = (
            "has no packed cache, and its own files are never deleted" if name and path.exists() else "is not on disk"
        )
        raise ModelError(f"{name!r} {description}; `treadle models` lists what can be removed")
    return RemovalPlan([*packs, *_headers(source for sources in packs.values() for source in sources)])


def _repositories() -> dict[str, Path]:
    folders = hub.hub_cache().glob("models--*/")
    return {folder.name.removeprefix("models--").replace("--", "/"): folder for folder in folders}


def _gguf_models(repository: Path) -> list[GgufModel]:
    return models_among(file for snapshot in repository.glob("snapshots/*/") for file in gguf_files(snapshot))


def _files(folder: Path) -> set[Path]:
    """Links are followed, so that each file counts once."""
    return {file.resolve() for file in folder.rglob("*") if file.is_file()}


def _blobs(repository: Path, links: Iterable[Path]) -> frozenset[Path]:
    """Where the links lead in the repository's own store of contents."""
    targets = (link.readlink() for link in links if link.is_symlink())
    return frozenset(repository / "blobs" / target.name for target in targets if target.parent.name == "blobs")


def _made_from(sources: Collection[Path], files: set[Path], folder: Path | None = None) -> bool:
    """Whether a pack's sources are among `files`, or were in `folder` until something else deleted them."""
    if folder and any(source.is_relative_to(folder) for source in sources):
        return True
    return bool(sources) and files.issuperset(sources)


def _local_name(pack: Path, sources: list[Path]) -> str:
    return str(pack if not sources else sources[0] if sources[0].suffix == ".gguf" else sources[0].parent)


def _headers(files: Iterable[Path]) -> set[Path]:
    """The folders into which these files' GGUF headers were unpacked."""
    hashes = {found[:32] for found in map(recorded_fingerprint, files) if found}
    return {folder for folder in cache_folder().glob("gguf-v*/*/") if folder.name[:32] in hashes}


def _folder_size(folders: Iterable[Path]) -> int:
    return sum(_size(_files(folder)) for folder in folders)


def _size(files: Iterable[Path]) -> int:
    total = 0
    for file in files:
        with suppress(OSError):  # a download or a load may be under way
            total += file.stat().st_size
    return total
