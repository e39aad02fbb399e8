"""The core for a chat model in this process: it loads media, renders the prompt, and submits to the engine."""

import logging
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import PurePath
from typing import Any

from treadle.cores.chat.decoding import OutputDecoder
from treadle.cores.chat.media_loading import MediaLoader
from treadle.cores.chat.planning import Planner
from treadle.cores.host import Host, HostedJob
from treadle.cores.reading.media_reader import LoadedItem, MediaReader
from treadle.cores.reading.media_text import ReadRequest
from treadle.render import Prompt, Renderer
from treadle.render.templates.discovery import resolve_template_source
from treadle.types.job import Core, Job
from treadle.types.request import Request
from treadle_engine import Checkpoint, Engine, EngineOptions, EngineOutput, EngineRequest, MediaInput
from treadle_multimodal import MediaPolicy, Preprocessor
from treadle_types.errors import ModelError, ServerError
from treadle_types.media import Document, Embedding, Image, Media

MAX_PREPROCESSED = 4  # requests whose tensors wait for the encoder; one photo's can take 50 MB
SCAN_THREADS = 8  # requests that take turns at the reader, each holding a decoded page
MAX_COUNTED_TOKENS = 1 << 20

log = logging.getLogger("treadle")


class ChatCore(Host[Engine]):
    """Prepares each request on a pool of threads, so that neither its caller nor the engine waits for that."""

    _STAT_FILES = ("config.json", "generation_config.json", "tokenizer_config.json", "chat_template.jinja")

    def __init__(
        self,
        model: str,
        *,
        chat_template: str | PurePath | None = None,
        format: str | None = None,
        media_policy: MediaPolicy | None = None,
        transcriber: str | os.PathLike[str] | Core | None = None,
        reader: str | os.PathLike[str] | None = None,
        default_reader: str = "auto",
        **options: Any,
    ) -> None:
        self._template, policy = None, media_policy or MediaPolicy()
        if chat_template is not None:  # before the weights, so that a wrong one is refused at once
            self._template = resolve_template_source(
                Checkpoint.open(model, revision=options.get("revision")), chat_template
            )
        with ExitStack() as loaded:
            self._media_reader = MediaReader(reader, policy, ChatCore, self._transcriber if transcriber else None)
            loaded.callback(self._media_reader.close)
            self.reader_name = self._media_reader.reader_name
            # The default reader stays out of `identity`, so that changing it invalidates no `map` checkpoint.
            self._chosen_reader = None if str(reader) in ("None", "auto", default_reader) else self.reader_name
            if isinstance(transcriber, str | os.PathLike):
                transcriber = loaded.enter_context(closing(_load_transcriber(transcriber, policy, options)))
            self.transcriber = transcriber
            super().__init__(engine := Engine(model, EngineOptions(**options)), "chat", policy)
            loaded.push(self._resources)
            self._renderer = renderer = Renderer(
                engine.checkpoint,
                engine.tokenizer,
                chat_template=self._template,
                format=format,
                max_context=engine.max_context,
                media_policy=policy,
                preprocessor=_fallback_preprocessor(engine),
            )
            sees = bool(renderer.preprocessor.placeholder)
            self._planner, self._media_loader = Planner(engine, renderer), MediaLoader(self._media_reader, sees)
            self._resources = loaded.pop_all()
        self.tokenizer = engine.tokenizer
        self.info = replace(self.info, format=renderer.format.name, thinks=renderer.thinks, sees=sees)
        # Separate pools, so that slow schemas, downloads, pictures, scans and recordings never delay a lighter request.
        self._tool_pool = self._new_pool(8, "tools")
        self._media_pool = self._new_pool(8, "media")
        self._scan_pool = self._new_pool(SCAN_THREADS, "scan")
        self._audio_pool = self._new_pool(32, "audio")
        self._preprocessing = threading.Semaphore(MAX_PREPROCESSED)

    @property
    def memory_bytes(self) -> int:
        return self.engine.memory_bytes + int(getattr(self.transcriber, "memory_bytes", 0))

    def prompt_tokens(self, request: Request) -> Sequence[int]:
        """Return the prompt's token ids, even if they exceed the context. This blocks."""
        self.engine.process.check()
        files = self._media_loader.load(request, lambda: self._closed)
        request = self._media_loader.opened(request, files, lambda: self._closed)
        return self._planner.prompt(request, max(2 * self.info.max_context, MAX_COUNTED_TOKENS)).token_ids

    def submit_read(self, request: ReadRequest) -> Job:
        """Convert one media item to text. The job's only item is a `MediaText`."""
        return self._admit(self._pool_for(request), partial(self._start_read, request))

    def sleep(self) -> None:
        self.engine.sleep()

    def wake(self) -> None:
        self.engine.wake()

    def _identity_settings(self, line: int) -> list[Any]:
        options = self.engine.options
        precision = [self.info.quantization, options.dtype, options.kv_dtype]
        media = [self.transcriber and self.transcriber.identity.split("\n")[line], self.media_policy.max_item_tokens]
        reader = [{"reader": self._chosen_reader}] if self._chosen_reader else []
        return [precision, self._template, self.info.format, *(media if any(media) else ()), *reader]

    def _transcriber(self) -> Core:
        assert self.transcriber
        return self.transcriber

    def _pool_for(self, request: Request | ReadRequest) -> ThreadPoolExecutor:
        """The pool for the slowest kind of work that the request needs."""
        media, tools = ([request.item], ()) if isinstance(request, ReadRequest) else (request.media, request.tools)
        if self.transcriber and not all(isinstance(item, Image | Document | Embedding) for item in media):
            return self._audio_pool
        return self._media_pool if media else self._tool_pool if tools else self._pool

    def _start(self, request: Request, job: HostedJob) -> None:
        files = self._media_loader.load(request, partial(self._is_stopped, job))
        self._continue(job, partial(self._generate, request, files), self._media_loader.needs_reader(files))

    def _start_read(self, request: ReadRequest, job: HostedJob) -> None:
        file = self._media_reader.load(request.item, request.cache_scope)
        self._continue(job, partial(self._read, file, request.cache_scope), self._media_reader.needs_reader(file))

    def _continue(self, job: HostedJob, work: Callable[[Job], None], needs_reader: bool) -> None:
        """Do the rest of a job's preparation: on this thread, unless it has scans to read."""
        if needs_reader:
            job.run_on(self._scan_pool, work)
        else:
            work(job)

    def _read(self, file: LoadedItem, cache_scope: str, job: Job) -> None:
        job.put(self._media_reader.read_loaded(file, cache_scope, partial(self._is_stopped, job)), last=True)

    def _generate(self, request: Request, files: Mapping[Media, LoadedItem], job: Job) -> None:
        """Render the prompt, and submit it to the engine."""
        request = self._media_loader.opened(request, files, partial(self._is_stopped, job))
        prompt = self._planner.prompt(request)
        planned, decoder = self._planner.plan(request, prompt)
        job.translate = decoder.translate
        self._submit(planned, prompt, job)

    def _submit(self, planned: EngineRequest, prompt: Prompt, job: Job) -> None:
        """Preprocess the media that the encoder cache lacks, and submit the request to the engine."""
        keyed = [(f"{planned.cache_scope!a} {item.key}", item) for item in prompt.media]  # scopes share no embeddings
        with ExitStack() as pins, ExitStack() as slot:

            def pinned(key: str) -> bool:
                if pin := self.engine.pin(key):
                    pins.callback(pin.release)
                return pin is not None

            missing = {key: item for key, item in keyed if not pinned(key) and item.embedding is None}
            if missing:
                slot.enter_context(self._preprocessing)
            if self._is_stopped(job):
                return
            tensors = {key: item.tensors() for key, item in missing.items() if not pinned(key)}
            inputs = [
                MediaInput(key, item.positions, tensors.get(key), item.embedding, item.is_sound) for key, item in keyed
            ]
            for notice in prompt.notices():
                log.warning("%s", notice)
            slot_release = slot.pop_all()  # until the first output, by when the engine has let go of the tensors
            try:
                relay = _relay(job, planned.sampling.n, slot_release.close)
                handle = self.engine.submit(replace(planned, media=inputs), relay)
            except BaseException:
                slot_release.close()
                raise
            job.on_cancel(handle.cancel)
            job.put(OutputDecoder.ADMITTED)


def _load_transcriber(model: str | os.PathLike[str], policy: MediaPolicy, options: Mapping[str, Any]) -> Core:
    from treadle.cores.speech.local import SpeechCore, is_speech

    name = os.fspath(model)
    if not is_speech(Checkpoint.open(name)):
        raise ModelError(f"the transcriber {name} is not a speech model, such as openai/whisper-base")
    shared = {keyword: options[keyword] for keyword in ("device", "backend") if keyword in options}
    # It is small beside the model that it serves, so fewer bits would cost words and save little.
    return SpeechCore(name, media_policy=policy, quantization=options.get("quantization") and "int8", **shared)


def _fallback_preprocessor(engine: Engine) -> Preprocessor | None:
    """Return transformers' preprocessor for a fallback model, even if Treadle has one for its family."""
    if not engine.fallback:
        return None
    from treadle_multimodal.families.borrowed import FallbackPreprocessor

    model: Any = engine.model
    return FallbackPreprocessor(model.pictures) if model.pictures else Preprocessor(engine.checkpoint.json)


def _relay(job: Job, choices: int, on_first: Callable[[], None]) -> Callable[[EngineOutput], None]:
    """Return the engine's output callback, which runs on the compute thread and feeds the job."""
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
