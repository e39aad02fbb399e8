"""From the `reader` setting to what reads pictures and scanned pages."""

from __future__ import annotations

import os
import re
import threading
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

from treadle.types.job import CoreOpener
from treadle_types.errors import ModelError, ServerError

if TYPE_CHECKING:
    import PIL.Image

    from treadle_multimodal.document.contents import PageReader, Recognition

# The default reader, PP-OCRv6 small: the hub repository and commit of its detector, and of its recognizer.
DEFAULT_REPOSITORIES = (
    ("PaddlePaddle/PP-OCRv6_small_det_onnx", "28fe5895c24fd108c19eb3e8479f4ab385fbfc62"),
    ("PaddlePaddle/PP-OCRv6_small_rec_onnx", "b8f84f0b80c529de40b4fbb3544b84fa7233a513"),
)
FALLBACK_MODEL = "ibm-granite/granite-docling-258M"
PPOCR_PARTS = ("det", "rec")
PPOCR_FILES = ("inference.onnx", "inference.yml")

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(:[\w.-]+)?")
_ppocr_lock = threading.Lock()


class LazyReader:
    """Call it, from any thread, for the reader. The first call loads it, and a load that fails is tried again."""

    def __init__(self, name: str, load: Callable[[], PageReader]) -> None:
        self.name = name  # "auto", an absolute folder or a hub name
        self._load = load
        self._lock = threading.Lock()
        self._reader: PageReader | None = None
        self._closed = False

    def __call__(self) -> PageReader:
        with self._lock:
            if self._closed:
                raise ServerError("the reader is closed")
            if self._reader is None:
                self._reader = self._load()
            return self._reader

    def close(self) -> None:
        with self._lock:
            reader, self._reader, self._closed = self._reader, None, True
        if reader is not None:
            reader.close()


def open_reader(name: str | os.PathLike[str] | None, open_core: CoreOpener) -> LazyReader | None:
    """Check a `reader` setting, without downloading or loading anything.

    Args:
        name: "none", a PP-OCR folder, or a vision model's hub name or folder. "auto" and None stand for
            $TREADLE_READER or, where that is not set, the default reader.
        open_core: Loads a vision model, if the reader turns out to be one.

    Returns:
        None for "none".

    Raises:
        ModelError: The setting cannot name a reader.
    """
    if not isinstance(name, str | os.PathLike | None):
        raise TypeError(f'reader must be "auto", "none", a folder or a hub name, not {type(name).__name__}')
    setting = "reader"
    if name is None or name == "auto":
        name, setting = os.environ.get("TREADLE_READER") or "auto", "TREADLE_READER"
    if name == "none":
        return None
    if name == "auto":
        return LazyReader("auto", partial(_load_default, open_core))
    folder = Path(os.path.expanduser(name)).absolute()  # noqa: PTH111 (Path's raises for an unknown user)
    if not (name and os.path.isdir(folder)):  # noqa: PTH112 (Path's raises for a name that is too long)
        if isinstance(name, str) and _HUB_NAME.fullmatch(name) and not os.path.exists(folder):  # noqa: PTH110
            return LazyReader(name, partial(_load_vision_model, name, open_core))
        raise ModelError(f'{setting} must be "auto", "none", a folder or a hub name, and {os.fspath(name)!r} is not')
    if (folder / "config.json").is_file() or any(folder.glob("*.gguf")):
        return LazyReader(str(folder), partial(_load_vision_model, str(folder), open_core))
    needed = [f"{part}/{file}" for part in PPOCR_PARTS for file in PPOCR_FILES]
    if missing := [file for file in needed if not (folder / file).is_file()]:
        raise ModelError(
            f"{folder} is no reader: it has neither a PP-OCR model's {', '.join(missing)} "
            "nor a vision model's config.json"
        )
    return LazyReader(str(folder), partial(_load_ppocr, *(folder / part for part in PPOCR_PARTS)))


def _load_default(open_core: CoreOpener) -> PageReader:
    try:
        folders = _download_default(again=False)
        try:
            return _load_ppocr(*folders)
        except ModelError:  # the cached copy is damaged
            return _load_ppocr(*_download_default(again=True))
    except ModelError as error:
        unavailable = f"the default reader is not available ({error})"
    try:
        reader = _load_vision_model(FALLBACK_MODEL, open_core)
    except ModelError as error:
        raise ModelError(f"{unavailable}, and nor is the one that stands in for it ({error})") from error
    return _WithNotice(reader, f"read with {FALLBACK_MODEL}, which makes more mistakes, because {unavailable}")


def _download_default(again: bool) -> list[Path]:
    """The hub's client asks for nothing when it has a file of a pinned commit already."""
    from treadle_engine import download

    folders = {}
    for repository, commit in DEFAULT_REPOSITORIES:
        for file in PPOCR_FILES:
            if (path := download(repository, commit, file, again)) is None:
                raise ModelError(f"{repository} has no {file}")
            folders[repository] = path.parent
    return list(folders.values())


def _load_ppocr(det_folder: Path, rec_folder: Path) -> PageReader:
    """One for the whole process, for as long as its files stay the same."""
    try:
        stats = [(folder / file).stat() for folder in (det_folder, rec_folder) for file in PPOCR_FILES]
    except OSError as error:
        raise ModelError(f"cannot read {error.filename}: {error.strerror}") from error
    with _ppocr_lock:
        return _shared_ppocr(det_folder, rec_folder, tuple((stat.st_size, stat.st_mtime_ns) for stat in stats))


@lru_cache(maxsize=2)
def _shared_ppocr(det_folder: Path, rec_folder: Path, _versions: object) -> PageReader:
    from treadle_multimodal.document.ppocr import PPOCRReader

    return PPOCRReader(det_folder, rec_folder)


def _load_vision_model(name: str, open_core: CoreOpener) -> PageReader:
    from treadle.cores.reading.vision.reader import load_vision_reader

    return load_vision_reader(name, open_core)


class _WithNotice:
    """A reader that adds a notice to everything that it reads."""

    def __init__(self, reader: PageReader, notice: str) -> None:
        self._reader, self._notice = reader, notice

    def recognize(self, picture: PIL.Image.Image) -> Recognition:
        recognition = self._reader.recognize(picture)
        return replace(recognition, notices=(self._notice, *recognition.notices))

    def close(self) -> None:
        self._reader.close()
