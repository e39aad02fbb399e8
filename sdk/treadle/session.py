"""The logic behind `LLM` and `AsyncLLM`, written once as flows."""

from collections.abc import Callable, Mapping
from concurrent.futures import Future
from functools import partial
from os import PathLike
from typing import TYPE_CHECKING, Any, TypeVar

from treadle.agent.loop import Agent
from treadle.bulk.mapping import Mapper
from treadle.bulk.work import BulkWork, ChatWork
from treadle.concurrency.deadlines import check_timeout, with_timeout
from treadle.concurrency.flow import Flow, Task, finish, until
from treadle.concurrency.progress import with_progress, with_status
from treadle.concurrency.threads import on_thread
from treadle.cores import speech
from treadle.cores.loading import check_options, open_core
from treadle.intake import chat_request, chat_settings, text_request
from treadle.structured.answer import answer, events
from treadle.types.job import Core, Info
from treadle.types.reply import Reply
from treadle.types.request import Request
from treadle.types.snapshots import with_snapshots
from treadle_types.errors import ModelError, ServerError, TreadleError
from treadle_types.events import Event
from treadle_types.media import Media
from treadle_types.options import check_int
from treadle_types.system.forks import OwningProcess

if TYPE_CHECKING:
    from treadle.extraction.record import Extraction, Extractions
    from treadle_multimodal import MediaPolicy

Item = TypeVar("Item")
Result = TypeVar("Result")


class Session:
    """Owns a core. Each method validates its arguments at once, and returns a flow that does the work."""

    def __init__(self, model: str | PathLike[str] | Core, options: Mapping[str, Any], *, asynchronous: bool) -> None:
        check_options(options)
        self._asynchronous, self._closed = asynchronous, False
        self._media_policy: MediaPolicy | None = options.get("media_policy")
        self._process = OwningProcess()
        self._core: Future[Core] = Future()
        if asynchronous and isinstance(model, str | PathLike):
            self._core = on_thread(partial(open_core, model, **options), "load")
        else:
            self._core.set_result(open_core(model, **options))

    @property
    def info(self) -> Info:
        return self._core_future().result().info

    def core(self) -> Task[Core]:
        """Wait for the model to load, and return its core."""
        core = yield from until(self._core_future(), "loading the model")
        if self._closed:
            raise ServerError("the model is closed")
        return core

    def chat(self, input: Any, retries: int, /, timeout: Any = None, **options: Any) -> Flow[Event, Reply]:
        request, retries = chat_request(input, **options), check_int("retries", retries, 0)

        def work(core: Core) -> Flow[Event, Reply]:
            return with_snapshots(request, self._policy(core), partial(answer, core, retries=retries))

        return self._call("chat", timeout, work)

    def stream(self, input: Any, retries: int, /, timeout: Any = None, **options: Any) -> Flow[Event, Reply]:
        request = chat_request(input, **options)
        check_int("retries", retries, 0)

        def work(core: Core) -> Flow[Event, Reply]:
            return with_snapshots(request, self._policy(core), partial(events, core))

        return self._call("stream", timeout, work, streams_text=True)

    def generate(self, prompt: Any, /, timeout: Any = None, **options: Any) -> Flow[Event, Reply]:
        request = text_request(prompt, **options)
        return self._call("generate", timeout, lambda core: answer(core, request, retries=0))

    def map(
        self, inputs: Any, retries: int, checkpoint: Any, progress: Any, concurrency: int, /, **options: Any
    ) -> Flow[Reply | TreadleError, None]:
        timeout = options.pop("timeout", None)
        settings, retries = chat_settings(**options), check_int("retries", retries, 0)
        work = partial(ChatWork, settings=settings, retries=retries)
        return self._bulk("map", work, inputs, checkpoint, progress, concurrency, timeout)

    def extract(self, input: Any, /, timeout: Any = None, **options: Any) -> "Flow[Event, Extraction[Any]]":
        from treadle.extraction.extractor import whole_file_extractor  # this loads the locales' data

        extractor = whole_file_extractor(options)
        return self._call("extract", timeout, partial(self._extract, extractor.extract, extractor.request(input)))

    def extract_each(self, input: Any, /, timeout: Any = None, **options: Any) -> "Flow[Event, Extractions]":
        from treadle.extraction.extractor import Extractor

        extractor = Extractor(**options)
        work = partial(self._extract, extractor.extract_each, extractor.request(input))
        return self._call("extract_each", timeout, work)

    def extract_many(
        self, inputs: Any, /, checkpoint: Any = None, progress: Any = None, concurrency: int = 8, **options: Any
    ) -> Flow[Any, None]:
        from treadle.extraction.bulk import ExtractionWork
        from treadle.extraction.extractor import whole_file_extractor
        from treadle.extraction.models import GivenModel

        timeout = options.pop("timeout", None)
        extractor = whole_file_extractor(options)

        def work(core: Core) -> BulkWork:
            return ExtractionWork(extractor, GivenModel(core))

        return self._bulk("extract_many", work, inputs, checkpoint, progress, concurrency, timeout, reads_media=True)

    def run(
        self, input: Any, retries: int, max_steps: int, pauses: Any, decisions: Any, /, streamed: bool, **options: Any
    ) -> Flow[Event, Reply]:
        timeout = check_timeout(options.pop("timeout", None))
        agent = Agent(
            input,
            options,
            retries=check_int("retries", retries, 0),
            max_steps=check_int("max_steps", max_steps, 1),
            pause_before=pauses,
            decisions=decisions,
            streamed=streamed,
            asynchronous=self._asynchronous,
            has_timeout=timeout is not None,
        )
        return self._call("run", timeout, lambda core: agent.steps(core, self._policy(core)), streams_text=streamed)

    def transcribe(
        self, audio: Any, live: bool, /, timeout: Any = None, **options: Any
    ) -> Flow[speech.Segment, speech.Transcript]:
        speech.speech_request(audio if isinstance(audio, Media) else b"", **options)
        flow = speech.transcribe
        if live:
            from treadle.cores.speech.live import transcribe_stream as flow  # loads numpy

        def work(core: Core) -> Flow[speech.Segment, speech.Transcript]:
            model = getattr(core, "transcriber", None) or core
            return with_status(flow(model, audio, **options), speech.transcription_status)

        return self._call("transcribe", timeout, work, streams_text=live)

    def pool(
        self, call: Callable[..., Flow[Any, Result]], /, *inputs: Any, timeout: Any = None, **options: Any
    ) -> Flow[Any, Result]:
        """`call` is `embed`, `classify` or `rerank`."""

        def work(core: Core) -> Flow[Any, Result]:
            if core.info.kind != "pooling":
                raise ModelError(f"{core.info.model} cannot {call.__name__}: it is a {core.info.kind} model")
            return call(core, *inputs, **options)

        return self._call(call.__name__, timeout, work)

    def set_asleep(self, asleep: bool) -> None:
        core: Any = finish(self.core())
        if core.info.kind != "chat" or not hasattr(core, "sleep"):
            raise ModelError(f"{core.info.model} cannot sleep; close it to free its memory")
        (core.sleep if asleep else core.wake)()

    def close(self) -> None:
        self._closed = True
        if (self._process.is_current or self._core.done()) and not self._core.exception():  # waits for a load under way
            self._core.result().close()

    def _core_future(self) -> Future[Core]:
        """The core's future. In a forked child, the thread that would complete it is gone."""
        if not self._core.done():
            self._process.check()
        return self._core

    def _policy(self, core: Core, reads_media: bool = False) -> "MediaPolicy | None":
        """The model's media policy. A scripted model has none, unless the call reads media itself."""
        policy = self._media_policy or getattr(core, "media_policy", None)
        if policy is None and reads_media:
            from treadle_multimodal import MediaPolicy

            return MediaPolicy()
        return policy

    def _extract(self, extract: Callable[..., Flow[Event, Any]], request: Request, core: Core) -> Flow[Event, Any]:
        from treadle.extraction.models import GivenModel

        return with_snapshots(request, self._policy(core, reads_media=True), partial(extract, GivenModel(core)))

    def _call(
        self, name: str, timeout: Any, work: Callable[[Core], Flow[Item, Result]], streams_text: bool = False
    ) -> Flow[Item, Result]:
        """The flow of one call, with its timeout and progress display."""
        flow = with_timeout(self._with_core(work), check_timeout(timeout))
        return with_progress(flow, name, on_terminal=not self._asynchronous, streams_text=streams_text)

    def _bulk(
        self,
        name: str,
        work: Callable[[Core], BulkWork],
        inputs: Any,
        checkpoint: Any,
        progress: Any,
        concurrency: int,
        timeout: Any,
        reads_media: bool = False,
    ) -> Flow[Reply | TreadleError, None]:
        """The flow of a call over many inputs."""
        mapper = Mapper(
            inputs,
            concurrency=concurrency,
            checkpoint=checkpoint,
            progress=progress,
            asynchronous=self._asynchronous,
            timeout=timeout,
        )
        flow = self._with_core(lambda core: mapper.results(work(core), self._policy(core, reads_media)))
        if progress is not None:
            return flow
        return with_progress(with_status(flow, lambda _: mapper.count()), name, on_terminal=not self._asynchronous)

    def _with_core(self, work: Callable[[Core], Flow[Item, Result]]) -> Flow[Item, Result]:
        return (yield from work((yield from self.core())))
