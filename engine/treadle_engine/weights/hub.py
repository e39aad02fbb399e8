"""Files from the Hugging Face hub. A download that fails leaves whatever worked before it working."""

import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

from safetensors import SafetensorError, safe_open

from treadle_engine.progress import ProgressBar
from treadle_engine.weights.fingerprints import fingerprint, published_sha256
from treadle_types.errors import ModelError
from treadle_types.system.paths import cache_folder

SMALL_FILES = ["*.json", "*.txt", "*.jinja", "*.model", "*.model.v*"]
NESTED_FILES = ["onnx/*", "original/*", "openvino/*", "runs/*"]
RECHECK_SECONDS = 24 * 3600
LOG_IN = "run `hf auth login`, or set HF_TOKEN"

log = logging.getLogger("treadle")


def snapshot(name: str, revision: str | None, fetch_weights: Callable[[Path], object]) -> Path:
    """A folder with a model's small files. A newer revision replaces one in use only once its weights are here too.

    It asks the hub at most once a day: its client and a round trip would be a large part of a start.
    """
    link, known = cache_folder() / "hub" / quote(f"{name}@{revision or ''}", safe=""), None
    with suppress(OSError):
        if (link / "config.json").exists() and link.readlink().is_relative_to(_hub_cache()):
            known = link.readlink()
            if time.time() - link.lstat().st_mtime < RECHECK_SECONDS:
                return _repaired(name, known)
    known = known or _cached_snapshot(name, revision)
    in_use = known if known and any(known.glob("*.safetensors")) else None
    try:
        folder = _repaired(name, _small_files(name, revision))
        if in_use and folder != in_use:
            fetch_weights(folder)
    except ModelError as error:
        if not in_use:
            raise
        log.warning("%s; using the copy that is already here", error)
        folder = in_use
    with suppress(OSError):
        link.parent.mkdir(parents=True, exist_ok=True)
        draft = link.with_name(f"{link.name}.{os.getpid()}")
        draft.symlink_to(folder.absolute())
        draft.replace(link)
    return folder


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


def is_whole(path: Path) -> bool:
    """Whether a file exists and is undamaged. Weights are checked against the hub's hash whenever they change."""
    try:
        if path.suffix in (".safetensors", ".gguf") and (published := published_sha256(path)):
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


def _hub_cache() -> Path:
    return Path(_client().constants.HF_HUB_CACHE).expanduser().resolve()


def _cached_snapshot(name: str, revision: str | None) -> Path | None:
    """The snapshot in the hub's cache, found without the client, which offline refuses one that lacks any file."""
    with _hub_errors(name, revision, f"cannot look for {name} in the hub's cache") as client:
        found = client.try_to_load_from_cache(name, "config.json", _hub_cache(), revision)
    return Path(found).parent if isinstance(found, str) else None


def _repaired(name: str, folder: Path) -> Path:
    for file in folder.glob("*.json"):
        if not is_whole(file):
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
