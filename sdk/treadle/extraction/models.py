"""Which reader and which model take an input: the caller's own, or the defaults."""

from __future__ import annotations

import json
import threading
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from treadle.concurrency.flow import Task, in_thread
from treadle.cores.default_models import EXTRACTION_MODEL, PICTURE_MODEL, SPEECH_MODEL, VIDEO_MODEL
from treadle.cores.loading import open_core
from treadle.cores.reading import MediaReader, MediaText
from treadle.reading.jobs import reader_flow, reading_flow
from treadle.types.job import Core
from treadle_multimodal import MediaPolicy
from treadle_types.errors import ModelError, TreadleError
from treadle_types.media import Media

MIN_DOCUMENT_WORDS = 8  # a picture with fewer is a photo, which a model must look at


class ModelChoice(Protocol):
    """Gives extraction its reader and its model."""

    @property
    def identity(self) -> str:
        """Equal for two choices only if they give the same records."""

    def read(self, item: Media) -> Task[MediaText]:
        """The words of a file."""

    def core_for(self, texts: Sequence[MediaText]) -> Task[Core]:
        """The model for an input whose files have these words."""

    def close(self) -> None: ...


class GivenModel:
    """One model for every input, with its own reader and transcriber."""

    def __init__(self, core: Core, cache_scope: str = "") -> None:
        if core.info.kind != "chat":
            raise ModelError(f"{core.info.model} cannot extract: it is a {core.info.kind} model")
        self._core, self._cache_scope = core, cache_scope

    @property
    def identity(self) -> str:
        return json.dumps([self._core.identity, getattr(self._core, "reader_name", None)])

    def read(self, item: Media) -> Task[MediaText]:
        return reading_flow(self._core, item, cache_scope=self._cache_scope)

    def core_for(self, texts: Sequence[MediaText]) -> Task[Core]:
        yield from ()
        return self._core

    def close(self) -> None:
        self._core.close()


class DefaultModels:
    """Reads an input first, and then loads the model that it needs. `load` gives the core for a model's name."""

    def __init__(
        self, load: Callable[[str], Core], policy: MediaPolicy, reader: Any = None, transcriber: Any = SPEECH_MODEL
    ) -> None:
        self._load, self._lock = load, threading.Lock()
        self._cores: dict[str, Core | TreadleError] = {}
        self._reader = MediaReader(
            reader, policy, open_core, (lambda: self._core(transcriber)) if transcriber else None
        )
        self.identity = json.dumps([EXTRACTION_MODEL, PICTURE_MODEL, VIDEO_MODEL, self._reader.reader_name])

    def read(self, item: Media) -> Task[MediaText]:
        return reader_flow(self._reader, item)

    def core_for(self, texts: Sequence[MediaText]) -> Task[Core]:
        is_video = any(text.kind == "video" for text in texts)
        is_photo = bool(texts) and all(map(_is_photo, texts))
        return in_thread(self._core, VIDEO_MODEL if is_video else PICTURE_MODEL if is_photo else EXTRACTION_MODEL)

    def close(self) -> None:
        self._reader.close()
        for core in list(self._cores.values()):
            if not isinstance(core, TreadleError):
                core.close()

    def _core(self, name: str) -> Core:
        with self._lock:
            if name not in self._cores:
                try:
                    self._cores[name] = self._load(name)
                except TreadleError as error:  # kept, so that each later file does not wait for the same failure
                    self._cores[name] = error
        if isinstance(core := self._cores[name], TreadleError):
            raise core
        return core


def _is_photo(text: MediaText) -> bool:
    if text.kind not in ("picture", "pages") or text.contents is None:
        return False
    pages = text.contents.pages
    has_text_layer = any(page.text and not page.is_recognized for page in pages)
    return not has_text_layer and sum(len(page.words) for page in pages) < MIN_DOCUMENT_WORDS
