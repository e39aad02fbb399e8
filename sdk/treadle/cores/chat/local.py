"""The local pipeline: render, preprocess media, and hand the request to an engine in this process."""

import json
import logging
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cached_property, partial
from pathlib import PurePath
from typing import Any, TypeAlias

from treadle.cores.chat.decoding import OutputDecoder
from treadle.cores.chat.opening import Opener
from treadle.cores.chat.planning import Planner
from treadle.cores.loading import default_reader_name
from treadle.cores.reading.media_reader import LoadedItem, MediaReader
from treadle.cores.reading.media_text import ReadRequest
from treadle.render import Prompt, Renderer
from treadle.render.templates.discovery import chosen_source
from treadle.types.job import Core, Info, Job, Update
from treadle.types.request import Request
from treadle_engine.generation.engine import Engine
from treadle_engine.options import EngineOptions
from treadle_engine.request import EngineOutput, EngineRequest, MediaInput
from treadle_engine.weights.checkpoint import Checkpoint
from treadle_multimodal import MediaPolicy, Preprocessor
from treadle_types.errors import ModelError, OverloadedError, ServerError
from treadle_types.media import Document, Embedding, Image, Media
from treadle_types.system.forks import OwningProcess

PREPROCESSED_AHEAD = 4  # requests whose tensors wait for the encoder; one photo's can take 50 MB
SCANS_AT_ONCE = 8  # requests that take turns at the reader, each holding a decoded page
MOST_COUNTED = 1 << 20  # tokens

# Prepares a job. If the rest of the work needs the reader, it is returned as another step, for the pool of scans.
_Step: TypeAlias = Callable[[Job], "_Step | None"]

log = logging.getLogger("treadle")


class LocalCore:
    def __init__(
        self,
        model: str,
        *,
        chat_template: str | PurePath | None = None,
        format: str | None = None,
        media_policy: MediaPolicy | None = None,
        transcriber: str | os.PathLike[str] | Core | None = None,
        reader: str | os.PathLike[str] | None = None,
        **options: Any,
    ) -> None:
        self._template, self._policy = None, media_policy or MediaPolicy()
        if chat_template is not None:  # before the weights, so that a wrong one is refused at once
            self._template = chosen_source(Checkpoint.open(model, revision=options.get("revision")), chat_template)
        with ExitStack() as loaded:
            self._media_reader = MediaReader(
                reader, self._policy, LocalCore, self._transcriber if transcriber else None
            )
            loaded.callback(self._media_reader.close)
            self.reader_name = self._media_reader.reader_name
            # The default is left out of `identity`, or it would strand the checkpoints of jobs that read no scan.
            self._chosen_reader = None if str(reader) in ("None", "auto", default_reader_name()) else self.reader_name
            if isinstance(transcriber, str | os.PathLike):
                transcriber = loaded.enter_context(closing(_load_transcriber(transcriber, self._policy, options)))
            self.transcriber = transcriber
            self.engine = engine = loaded.enter_context(closing(Engine(model, EngineOptions(**options))))
            self._renderer = renderer = Renderer(
                engine.checkpoint,
                engine.tokenizer,
                chat_template=self._template,
                format=format,
                max_context=engine.max_context,
                media_policy=self._policy,
                preprocessor=_borrowed_preprocessor(engine),
            )
            sees = bool(renderer.preprocessor.placeholder)
            self._planner, self._opener = Planner(engine, renderer), Opener(self._media_reader, sees)
            self._loaded = loaded.pop_all()
        self.tokenizer = engine.tokenizer
        backend = engine.model.backend
        self.info = Info(
            backend.name,
            str(backend.device),
            engine.model.quantization,
            fallback=engine.fallback,
            model=model,
            max_context=engine.max_context,
            format=renderer.format.name,
            thinks=renderer.thinks,
            sees=sees,
        )
        # Pools apart, so that slow schemas, downloads, pictures, scans and recordings never hold up a lighter request.
        self._text_workers = ThreadPoolExecutor(4, thread_name_prefix="treadle-text")
        self._tool_workers = ThreadPoolExecutor(8, thread_name_prefix="treadle-tools")
        self._media_workers = ThreadPoolExecutor(8, thread_name_prefix="treadle-media")
        self._scan_workers = ThreadPoolExecutor(SCANS_AT_ONCE, thread_name_prefix="treadle-scan")
        self._listeners = ThreadPoolExecutor(32, thread_name_prefix="treadle-listen")
        self._preprocessing = threading.Semaphore(PREPROCESSED_AHEAD)
        self._unsubmitted: set[Job] = set()
        self._door = threading.Lock()
        self._closed = False
        self._process = OwningProcess()
        self._weights_identity = _weights_identity(engine.checkpoint)  # now, while the files are those that were loaded

    @cached_property
    def identity(self) -> str:
        options = self.engine.options
        precision = [self.info.quantization, options.dtype, options.kv_dtype]
        media = [self.transcriber and self.transcriber.identity, self._policy.max_item_tokens]
        reader = [{"reader": self._chosen_reader}] if self._chosen_reader else []
        settings = [self._template, self.info.format, *(media if any(media) else ()), *reader]
        return json.dumps([self._weights_identity, precision, *settings])

    @property
    def memory_bytes(self) -> int:
        return self.engine.memory_bytes + int(getattr(self.transcriber, "memory_bytes", 0))

    def prompt_tokens(self, request: Request) -> Sequence[int]:
        """What the engine would be given, even if that is more than the context holds. This blocks."""
        self._process.check()
        files = self._opener.load(request, lambda: self._closed)
        request = self._opener.opened(request, files, lambda: self._closed)
        return self._planner.prompt(request, max(2 * self.info.max_context, MOST_COUNTED)).token_ids

    def submit(self, request: Request) -> Job:
        return self._admit(self._workers_for(request.media, bool(request.tools)), partial(self._load, request))

    def submit_read(self, request: ReadRequest) -> Job:
        """Read one item into words. The job's only item is a `MediaText`."""
        return self._admit(self._workers_for([request.item]), partial(self._load_to_read, request))

    def sleep(self) -> None:
        self.engine.sleep()

    def wake(self) -> None:
        self.engine.wake()

    def close(self) -> None:
        if not self._process.is_current:
            return
        with self._door:
            self._closed = True
            unsubmitted = list(self._unsubmitted)
        for job in unsubmitted:
            job.fail(ServerError("the model is closed"))
        for workers in (
            self._text_workers,
            self._tool_workers,
            self._media_workers,
            self._scan_workers,
            self._listeners,
        ):
            workers.shutdown(wait=False, cancel_futures=True)
        self._loaded.close()

    def _transcriber(self) -> Core:
        assert self.transcriber
        return self.transcriber

    def _workers_for(self, media: Sequence[Media], has_tools: bool = False) -> ThreadPoolExecutor:
        if self.transcriber and not all(isinstance(item, Image | Document | Embedding) for item in media):
            return self._listeners
        if media:
            return self._media_workers
        return self._tool_workers if has_tools else self._text_workers

    def _admit(self, workers: ThreadPoolExecutor, step: _Step) -> Job:
        self._process.check()
        job, options = Job(), self.engine.options
        with self._door:
            if self._closed:
                job.fail(ServerError("the model is closed"))
            elif len(self._unsubmitted) >= options.max_waiting + options.max_sequences:
                job.fail(OverloadedError(f"too many requests are waiting (max_waiting is {options.max_waiting})"))
            else:
                self._unsubmitted.add(job)
                workers.submit(self._run, step, job)
        return job

    def _run(self, step: _Step, job: Job) -> None:
        try:
            if not job.cancelled and (rest := step(job)):
                self._scan_workers.submit(self._run, rest, job)
                return
        except BaseException as error:  # raised again in the thread that takes the job's items
            job.fail(error)
        with self._door:
            self._unsubmitted.discard(job)

    def _is_stopped(self, job: Job) -> bool:
        return job.cancelled or self._closed

    def _load(self, request: Request, job: Job) -> _Step | None:
        files = self._opener.load(request, partial(self._is_stopped, job))
        start = partial(self._start, request, files)
        return start if self._opener.needs_reader(files) else start(job)

    def _load_to_read(self, request: ReadRequest, job: Job) -> _Step | None:
        file = self._media_reader.load(request.item, request.cache_scope)
        read = partial(self._read, file, request.cache_scope)
        return read if self._media_reader.needs_reader(file) else read(job)

    def _read(self, file: LoadedItem, cache_scope: str, job: Job) -> None:
        job.put(self._media_reader.read_loaded(file, cache_scope, partial(self._is_stopped, job)), last=True)

    def _start(self, request: Request, files: Mapping[Media, LoadedItem], job: Job) -> None:
        request = self._opener.opened(request, files, partial(self._is_stopped, job))
        planned, prompt, decoder = self._planner.plan(request)
        job.translate = _noting(decoder.translate, prompt) if request.media else decoder.translate
        self._submit(planned, prompt, job)

    def _submit(self, planned: EngineRequest, prompt: Prompt, job: Job) -> None:
        keyed = [(f"{planned.cache_scope!a} {item.key}", item) for item in prompt.media]  # scopes share no embeddings
        with ExitStack() as pins, ExitStack() as slot:

            def pinned(key: str) -> bool:
                if pin := self.engine.pin(key):
                    pins.callback(pin.release)
                return pin is not None

            missing = {key: item for key, item in keyed if not pinned(key) and item.embedding is None}
            if missing:
                slot.enter_context(self._preprocessing)
            if job.cancelled or self._closed:
                return
            tensors = {key: item.tensors() for key, item in missing.items() if not pinned(key)}
            inputs = [MediaInput(key, item.positions, tensors.get(key), item.embedding) for key, item in keyed]
            for notice in prompt.notices():
                log.warning("%s", notice)
            held = slot.pop_all()  # until the first output, by when the engine has let go of the tensors
            try:
                handle = self.engine.submit(replace(planned, media=inputs), _relay(job, planned.sampling.n, held.close))
            except BaseException:
                held.close()
                raise
            job.on_cancel(handle.cancel)
            job.put(OutputDecoder.ADMITTED)


_SETTINGS_FILES = ("config.json", "generation_config.json", "tokenizer_config.json", "chat_template.jinja")


def _weights_identity(checkpoint: Checkpoint) -> list[Any]:
    if checkpoint.on_hub:
        return [checkpoint.name, checkpoint.folder.name]  # the folder is named after the commit
    files = [*checkpoint.weight_files(), *map(checkpoint.folder.joinpath, _SETTINGS_FILES)]
    return [[file.name, file.stat().st_size, file.stat().st_mtime_ns] for file in files if file.exists()]


def _load_transcriber(model: str | os.PathLike[str], policy: MediaPolicy, options: Mapping[str, Any]) -> Core:
    from treadle.cores.speech.local import SpeechCore, is_speech

    name = os.fspath(model)
    if not is_speech(Checkpoint.open(name)):
        raise ModelError(f"the transcriber {name} is not a speech model, such as openai/whisper-base")
    shared = {keyword: options[keyword] for keyword in ("device", "backend") if keyword in options}
    # It is small beside the model that it serves, so fewer bits would cost words and save little.
    return SpeechCore(name, media_policy=policy, quantization=options.get("quantization") and "int8", **shared)


def _borrowed_preprocessor(engine: Engine) -> Preprocessor | None:
    """For a model that transformers' own module runs, even if its family has a preprocessor of ours."""
    if not engine.fallback:
        return None
    from treadle_multimodal.families.borrowed import Borrowed

    model: Any = engine.model
    return Borrowed(model.pictures) if model.pictures else Preprocessor(engine.checkpoint.json)


def _noting(translate: Callable[[list[Any]], list[Update]], prompt: Prompt) -> Callable[[list[Any]], list[Update]]:
    notices = prompt.notices

    def noted(outputs: list[Any]) -> list[Update]:
        updates = translate(outputs)
        for update in updates:
            if update.end:
                update.end = replace(update.end, notices=tuple(notices()))
        return updates

    return noted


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
        elif output.finish_reason == "cancelled":
            if not job.cancelled:  # then this function has raised, and the reader must not wait for ever
                job.fail(ServerError("the engine could not deliver the answer; the log has the cause"))
        else:
            choices -= output.finish_reason is not None
            # A grammar's forced opening comes before any step, so its time would hide the prompt's.
            forced = bool(output.certainty) and all(probability is None for _, probability in output.certainty)
            job.put(output, last=not choices, timed=not (forced and choices))

    return relay
