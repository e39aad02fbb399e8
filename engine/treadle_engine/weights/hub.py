"""Files from the Hugging Face hub. A download that fails leaves whatever worked before it working."""

import logging
import os
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

from safetensors import SafetensorError, safe_open

from treadle_engine.progress import ProgressBar, format_size
from treadle_engine.weights.fingerprints import fingerprint, published_sha256
from treadle_types.errors import ModelError
from treadle_types.system.paths import cache_folder

SMALL_FILES = ["*.json", "*.txt", "*.jinja", "*.model", "*.model.v*", "*.tiktoken"]
NESTED_FILES = ["onnx/*", "original/*", "openvino/*", "runs/*"]
PICKLED_WEIGHTS = "pytorch_model.bin"
RECHECK_SECONDS = 24 * 3600
AVAILABLE_WITHIN_SECONDS = 3
LOG_IN = "run `hf auth login`, or set HF_TOKEN"

log = logging.getLogger("treadle")


class ListedFile(NamedTuple):
    """A file of a repository, as the hub lists it."""

    size: int
    is_cached: bool  # under any revision


class ListUnavailable(ModelError):
    """The hub did not list a repository's files."""


def snapshot(name: str, revision: str | None, fetch_weights: Callable[[Path], object]) -> Path:
    """A folder with a model's small files. A newer revision replaces one in use only once its weights are here too.

    It asks the hub at most once a day: its client and a round trip would be a large part of a start.
    """
    known, is_recent = recall(name, revision)
    if not (known and (known / "config.json").exists()):
        known = _cached_snapshot(name, revision)
    elif is_recent:
        return _repaired(name, known)
    in_use = known if known and (any(known.glob("*.safetensors")) or (known / PICKLED_WEIGHTS).exists()) else None
    try:
        if in_use:
            check_available(name, revision)
        folder = _repaired(name, _small_files(name, revision))
        if in_use and folder != in_use:
            fetch_weights(folder)
    except ModelError as error:
        if not in_use:
            raise
        log.warning("%s; using the copy that is already here", error)
        folder = in_use
    remember(name, revision, folder)
    return folder


def recall(name: str, revision: str | None) -> tuple[Path | None, bool]:
    """The folder or GGUF file that a name last stood for, and whether that is too recent to ask the hub again."""
    link = _link(name, revision)
    with suppress(OSError):
        if link.exists() and link.readlink().is_relative_to(hub_cache()):
            return link.readlink(), time.time() - link.lstat().st_mtime < RECHECK_SECONDS
    return None, False


def remember(name: str, revision: str | None, target: Path) -> None:
    link = _link(name, revision)
    with suppress(OSError):
        link.parent.mkdir(parents=True, exist_ok=True)
        draft = link.with_name(f"{link.name}.{os.getpid()}")
        draft.symlink_to(target.absolute())
        draft.replace(link)


def expire(name: str, revision: str | None) -> None:
    """Makes the next use of a name ask the hub for a newer revision."""
    with suppress(OSError):
        os.utime(_link(name, revision), (0, 0), follow_symlinks=False)


def check_available(name: str, revision: str | None) -> None:
    """Raises `ListUnavailable` at once if the hub is down, where its client would go on trying for half a minute.

    Call it before looking for something newer than a copy that is already here.
    """
    if _client().constants.HF_HUB_OFFLINE:  # then the client does not try
        return
    with _listing(name, revision) as client:
        url = f"{client.constants.ENDPOINT}/api/models/{name}/tree/{quote(revision or 'main', safe='')}"
        headers = client.utils.build_hf_headers()
        response = client.get_session().get(url, headers=headers, timeout=AVAILABLE_WITHIN_SECONDS)
        if response.is_server_error or response.status_code in (408, 429):
            response.raise_for_status()


def list_files(name: str, revision: str | None) -> dict[str, ListedFile]:
    """A repository's files by path. Raises `ListUnavailable`."""
    blobs = repository_folder(name) / "blobs"
    with _listing(name, revision) as client:
        return {
            entry.path: ListedFile(entry.size, (blobs / (entry.lfs.sha256 if entry.lfs else entry.blob_id)).exists())
            for entry in client.HfApi().list_repo_tree(name, recursive=True, revision=revision)
            if isinstance(entry, client.RepoFile)
        }


def read_start(name: str, revision: str | None, file: str, size: int) -> bytes:
    """The first `size` bytes of a file, which are not cached."""
    with _hub_errors(name, revision, f"cannot read {file} of {name}") as client:
        url, data = client.hf_hub_url(name, file, revision=revision), bytearray()
        headers = client.utils.build_hf_headers() | {"Range": f"bytes=0-{size - 1}"}
        timeout = client.constants.HF_HUB_DOWNLOAD_TIMEOUT
        with client.get_session().stream("GET", url, headers=headers, timeout=timeout) as response:
            response.raise_for_status()
            for chunk in response.iter_bytes():  # a mirror may ignore the range
                data += chunk
                if len(data) >= size:
                    break
        return bytes(data[:size])


def free_disk() -> int | None:
    """The bytes that downloads can take, or None if the file system does not say."""
    with suppress(OSError):
        usage = shutil.disk_usage(next(folder for folder in (hub_cache(), *hub_cache().parents) if folder.exists()))
        return usage.free if usage.total else None
    return None


def check_disk(name: str, files: Iterable[ListedFile], other_choice: str = "") -> None:
    """Raises `ModelError` if there is no room for those of the files that are not cached."""
    needed, free = sum(file.size for file in files if not file.is_cached), free_disk()
    if free is not None and needed > free:
        raise ModelError(
            f"{name} needs {format_size(needed)} of disk, and {hub_cache()} has {format_size(free)} free; "
            f"{other_choice}make room with `treadle models remove`, or set HF_HOME to a folder on a larger disk"
        )


def hub_cache() -> Path:
    return Path(_client().constants.HF_HUB_CACHE).expanduser().resolve()


def repository_folder(name: str) -> Path:
    return hub_cache() / f"models--{name.replace('/', '--')}"


def cached_snapshots(name: str, revision: str | None) -> list[Path]:
    """The revision's folder in the hub's cache. With no revision older ones follow, as each may hold other files."""
    root, commit = repository_folder(name), revision or "main"
    with suppress(OSError):
        commit = (root / "refs" / commit).read_text()
    folders = sorted(root.glob("snapshots/*/"), key=lambda folder: (folder.name != commit, -folder.stat().st_mtime))
    return [folder for folder in folders if revision is None or folder.name == commit]


def has_safetensors(name: str, revision: str | None) -> bool:
    return any(any(folder.glob("*.safetensors")) for folder in cached_snapshots(name, revision))


def download(name: str, revision: str | None, file: str, again: bool = False) -> Path | None:
    """Downloads one file, and returns its path, or None if the hub has no such file.

    It runs on the caller's thread, since Ctrl-C would have to wait for the client's own threads.
    """

    class Bar(ProgressBar):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            options.pop("disable", None)  # the client would show nothing in a log
            if "position" not in options:  # otherwise it is one of Xet's two bars, which their own labels tell apart
                options["desc"] = f"Downloading {file}"
            if _client().utils.are_progress_bars_disabled():
                options["disable"] = True
            super().__init__(*arguments, **options)

    failure = f"cannot download {file} of {name}"
    with _hub_errors(name, revision, failure) as client, suppress(client.errors.RemoteEntryNotFoundError):
        return Path(client.hf_hub_download(name, file, revision=revision, force_download=again, tqdm_class=Bar))
    return None


def download_intact(name: str, revision: str | None, file: str) -> Path | None:
    """`download`, done once more if the file is damaged."""
    if (path := download(name, revision, file)) and not is_intact(path):
        download(name, path.parents[file.count("/")].name, file, again=True)
    return path


def is_intact(path: Path) -> bool:
    """Whether a file exists and is undamaged. Weights are checked against the hub's hash whenever they change."""
    try:
        if path.suffix in (".safetensors", ".gguf", ".bin") and (published := published_sha256(path)):
            return fingerprint(path) == published
        if path.suffix == ".safetensors":
            with safe_open(path, "numpy"):
                return True
        with path.open("rb") as file:
            if path.suffix != ".json":
                return True
            file.seek(max(path.stat().st_size - 64, 0))  # parsing a tokenizer twice would slow every start
            return file.read().rstrip().endswith((b"}", b"]"))
    except (OSError, SafetensorError):
        return False


def _client() -> Any:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")  # the client reads it when first imported
    import huggingface_hub.constants  # this much is quick; the rest is imported when used

    return huggingface_hub


def _link(name: str, revision: str | None) -> Path:
    return cache_folder() / "hub" / quote(f"{name}@{revision or ''}", safe="")


def _cached_snapshot(name: str, revision: str | None) -> Path | None:
    """The snapshot in the hub's cache, found without the client, which offline refuses one that lacks any file."""
    with _hub_errors(name, revision, f"cannot look for {name} in the hub's cache") as client:
        found = client.try_to_load_from_cache(name, "config.json", hub_cache(), revision)
    return Path(found).parent if isinstance(found, str) else None


def _repaired(name: str, folder: Path) -> Path:
    for file in folder.glob("*.json"):
        if not is_intact(file):
            with suppress(ModelError):  # if the file is needed, its reader will name it
                download(name, folder.name, file.name, again=True)
    return folder


def _small_files(name: str, revision: str | None) -> Path:
    class Hidden(ProgressBar):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            options["disable"] = True
            super().__init__(*arguments, **options)

    with _hub_errors(name, revision, f"{name!r} is not a folder, and the Hugging Face hub did not give it") as client:
        options = {"allow_patterns": SMALL_FILES, "ignore_patterns": NESTED_FILES, "tqdm_class": Hidden}
        try:
            return Path(client.snapshot_download(name, revision=revision, **options))
        except client.errors.LocalEntryNotFoundError as error:
            if not isinstance(error.__cause__, client.errors.HfHubHTTPError):
                raise
        # A mirror's index can name a commit that it does not hold yet. A file comes with one that it does.
        commit = Path(client.hf_hub_download(name, "config.json", revision=revision)).parent.name
        return Path(client.snapshot_download(name, revision=commit, **options))


@contextmanager
def _listing(name: str, revision: str | None) -> Iterator[Any]:
    try:
        with _hub_errors(name, revision, f"the Hugging Face hub did not list the files of {name}") as client:
            yield client
    except ModelError as error:
        raise ListUnavailable(str(error)) from error


@contextmanager
def _hub_errors(name: str, revision: str | None, failure: str) -> Iterator[Any]:
    huggingface_hub = _client()
    from huggingface_hub import errors

    try:
        yield huggingface_hub
    except errors.GatedRepoError as error:
        raise ModelError(f"{name} is gated: accept its terms on the hub, then {LOG_IN}") from error
    except errors.RevisionNotFoundError as error:
        raise ModelError(f"{name} has no revision {revision!r}") from error
    except errors.HFValidationError as error:
        raise ModelError(f"no model {name!r}: it is neither a folder nor a name on the Hugging Face hub") from error
    except errors.RepositoryNotFoundError as error:  # the hub gives a private model and a missing one the same answer
        raise ModelError(
            f"no model {name!r}: it is neither a folder nor a name that the Hugging Face hub shows; "
            f"if it is private, {LOG_IN}"
        ) from error
    except Exception as error:  # the client lets its HTTP library's own errors through
        cause = error.__cause__ or error
        if getattr(getattr(cause, "response", None), "status_code", None) in (401, 403):
            raise ModelError(f"the Hugging Face hub refused access to {name}; {LOG_IN}") from error
        raise ModelError(f"{failure}: {' '.join(str(cause).split())[:200]}") from error
