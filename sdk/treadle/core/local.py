"""The local pipeline: render, preprocess media, and hand the request to an engine in this process."""

import json
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from pathlib import Path, PurePath
from typing import Any

from treadle.core.decoding import Decoder
from treadle.core.job import Info, Job
from treadle.core.planning import Planner
from treadle.render import Renderer
from treadle.request import Request
from treadle_engine.engine import Engine
from treadle_engine.options import EngineOptions
from treadle_engine.request import EngineOutput, EngineRequest, MediaInput
from treadle_multimodal import MediaPolicy
from treadle_types.errors import ModelError, OverloadedError, ServerError

PREPROCESSED_AHEAD = 4  # requests whose tensors wait for the encoder; one photo's can take 50 MB


class LocalCore:
    def __init__(
        self,
        model: str,
        *,
        chat_template: str | PurePath | None = None,
        format: str | None = None,
        media_policy: MediaPolicy | None = None,
        **options: Any,
    ) -> None:
        self._template = _read_template(chat_template)
        self.engine = engine = Engine(model, EngineOptions(**options))
        try:
            renderer = Renderer(
                engine.checkpoint,
                engine.tokenizer,
                chat_template=self._template,
                format=format,
                max_context=engine.max_context,
                media_policy=media_policy or MediaPolicy(),
            )
            self._planner = Planner(engine, renderer)
        except BaseException:
            engine.close()
            raise
        backend = engine.model.backend
        self.info = Info(
            backend.name,
            str(backend.device),
            engine.model.quantization,
            fallback=False,
            model=model,
            max_context=engine.max_context,
            format=renderer.format.name,
        )
        # Two pools, so that slow downloads and large pictures never hold up a request that has none.
        self._text_workers = ThreadPoolExecutor(4, thread_name_prefix="treadle-text")
        self._media_workers = ThreadPoolExecutor(8, thread_name_prefix="treadle-media")
        self._preprocessing = threading.Semaphore(PREPROCESSED_AHEAD)
        self._unsubmitted: set[Job] = set()
        self._door = threading.Lock()
        self._closed = False

    @cached_property
    def identity(self) -> str:
        checkpoint, options = self.engine.checkpoint, self.engine.options
        if checkpoint.on_hub:
            weights: Any = [checkpoint.name, checkpoint.folder.name]  # the folder is named after the commit
        else:
            files = [*checkpoint.weight_files(), *map(checkpoint.folder.joinpath, _SETTINGS_FILES)]
            weights = [[file.name, file.stat().st_size, file.stat().st_mtime_ns] for file in files if file.exists()]
        precision = [self.info.quantization, options.dtype, options.kv_dtype]
        return json.dumps([weights, precision, self._template, self.info.format])

    def submit(self, request: Request) -> Job:
        job, options = Job(), self.engine.options
        with self._door:
            if self._closed:
                job.fail(ServerError("the model is closed"))
            elif len(self._unsubmitted) >= options.max_waiting + options.max_sequences:
                job.fail(OverloadedError(f"too many requests are waiting (max_waiting is {options.max_waiting})"))
            else:
                self._unsubmitted.add(job)
                (self._media_workers if request.media else self._text_workers).submit(self._start, request, job)
        return job

    def close(self) -> None:
        with self._door:
            self._closed = True
            unsubmitted = list(self._unsubmitted)
        for job in unsubmitted:
            job.fail(ServerError("the model is closed"))
        for workers in (self._text_workers, self._media_workers):
            workers.shutdown(wait=False, cancel_futures=True)
        self.engine.close()

    def _start(self, request: Request, job: Job) -> None:
        try:
            if not job.cancelled:
                planned, media, decoder = self._planner.plan(request)
                job.translate = decoder.translate
                self._submit(planned, media, job)
        except BaseException as error:  # raised again in the reader's thread
            job.fail(error)
        finally:
            with self._door:
                self._unsubmitted.discard(job)

    def _submit(self, planned: EngineRequest, media: Sequence[Any], job: Job) -> None:
        keyed = [(f"{planned.cache_scope!a} {item.key}", item) for item in media]  # scopes share no embeddings
        with ExitStack() as pins, ExitStack() as slot:

            def pinned(key: str) -> bool:
                if pin := self.engine.pin(key):
                    pins.callback(pin.release)
                return pin is not None

            missing = {key: item for key, item in keyed if not pinned(key)}
            if missing:
                slot.enter_context(self._preprocessing)
            if job.cancelled or self._closed:
                return
            tensors = {key: item.tensors() for key, item in missing.items() if not pinned(key)}
            inputs = [MediaInput(key, item.positions, tensors.get(key)) for key, item in keyed]
            held = slot.pop_all()  # until the first output, by when the engine has let go of the tensors
            try:
                handle = self.engine.submit(replace(planned, media=inputs), _relay(job, planned.sampling.n, held.close))
            except BaseException:
                held.close()
                raise
            job.on_cancel(handle.cancel)
            job.put(Decoder.ADMITTED)


_SETTINGS_FILES = ("config.json", "generation_config.json", "tokenizer_config.json", "chat_template.jinja")


def _relay(job: Job, choices: int, on_first: Callable[[], None]) -> Callable[[EngineOutput], None]:
    """What runs on the compute thread for each token."""
    begun = False

    def relay(output: EngineOutput) -> None:
        nonlocal begun, choices
        if not begun:
            begun = True
            on_first()
        if output.error:
            job.fail(output.error)
        elif output.finish_reason != "cancelled":
            choices -= output.finish_reason is not None
            job.put(output, last=not choices)

    return relay


def _read_template(template: str | PurePath | None) -> str | None:
    if template is None or (isinstance(template, str) and ("{{" in template or "{%" in template)):
        return template
    try:
        return Path(template).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise ModelError(f"chat_template is neither Jinja text nor a readable file: {error}") from error
