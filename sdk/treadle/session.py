"""What `LLM` and `AsyncLLM` share. Each method checks its arguments at once, and gives a flow that does the work."""

import threading
from collections.abc import Callable, Generator, Mapping
from concurrent.futures import Future
from os import PathLike
from typing import Any, TypeVar

from treadle import speech
from treadle.agent.loop import Agent
from treadle.answer import answer, events
from treadle.bulk.mapping import Mapper
from treadle.bulk.work import ChatWork
from treadle.core.flow import Flow, Wait, finish, until
from treadle.core.job import Core, Info
from treadle.core.loading import check_options, open_core
from treadle.intake import chat_request, chat_settings, text_request
from treadle.intake.sampling import whole
from treadle.reply import Reply
from treadle_types.errors import ModelError, ServerError, TreadleError
from treadle_types.events import Event
from treadle_types.media import Media

Item = TypeVar("Item")
Result = TypeVar("Result")


class Session:
    def __init__(self, model: str | PathLike[str] | Core, options: Mapping[str, Any], *, asynchronous: bool) -> None:
        check_options(options)
        self._asynchronous, self._closed = asynchronous, False
        self._core: Future[Core] = Future()
        if asynchronous and isinstance(model, str | PathLike):
            threading.Thread(target=self._load, args=(model, options), name="treadle-load", daemon=True).start()
        else:
            self._core.set_result(open_core(model, **options))

    @property
    def info(self) -> Info:
        return self._core.result().info

    def core(self) -> Generator[Wait, None, Core]:
        core = yield from until(self._core)
        if self._closed:
            raise ServerError("the model is closed")
        return core

    def chat(self, input: Any, retries: int, /, **options: Any) -> Flow[Event, Reply]:
        request, retries = chat_request(input, **options), whole("retries", retries, 0)
        return self._with_core(lambda core: answer(core, request, retries))

    def stream(self, input: Any, retries: int, /, **options: Any) -> Flow[Event, Reply]:
        request = chat_request(input, **options)
        whole("retries", retries, 0)
        return self._with_core(lambda core: events(core, request))

    def generate(self, prompt: Any, /, **options: Any) -> Flow[Event, Reply]:
        request = text_request(prompt, **options)
        return self._with_core(lambda core: answer(core, request, retries=0))

    def map(
        self, inputs: Any, retries: int, checkpoint: Any, progress: Any, concurrency: int, /, **options: Any
    ) -> Flow[Reply | TreadleError, None]:
        settings, retries = chat_settings(**options), whole("retries", retries, 0)
        mapper = self._mapper(inputs, checkpoint, progress, concurrency)
        return self._with_core(lambda core: mapper.results(ChatWork(core, settings, retries)))

    def extract(self, input: Any, /, **options: Any) -> Flow[Event, Any]:
        from treadle.extraction.extractor import Extractor  # these load the locales' data
        from treadle.extraction.models import GivenModel

        extractor = Extractor(**options)
        request = extractor.request(input)
        return self._with_core(lambda core: extractor.extract(GivenModel(core), request))

    def extract_many(
        self, inputs: Any, /, checkpoint: Any = None, progress: Any = None, concurrency: int = 8, **options: Any
    ) -> Flow[Any, None]:
        from treadle.extraction.bulk import ExtractionWork
        from treadle.extraction.extractor import Extractor
        from treadle.extraction.models import GivenModel

        extractor, mapper = Extractor(**options), self._mapper(inputs, checkpoint, progress, concurrency)
        return self._with_core(lambda core: mapper.results(ExtractionWork(extractor, GivenModel(core))))

    def run(
        self, input: Any, retries: int, max_steps: int, pauses: Any, decisions: Any, /, streamed: bool, **options: Any
    ) -> Flow[Event, Reply]:
        agent = Agent(
            input,
            options,
            retries=whole("retries", retries, 0),
            max_steps=whole("max_steps", max_steps, 1),
            pause_before=pauses,
            decisions=decisions,
            streamed=streamed,
            asynchronous=self._asynchronous,
        )
        return self._with_core(agent.steps)

    def transcribe(self, audio: Any, live: bool, /, **options: Any) -> Flow[speech.Segment, speech.Transcript]:
        speech.speech_request(audio if isinstance(audio, Media) else b"", **options)
        flow = speech.transcribe_stream if live else speech.transcribe
        return self._with_core(lambda core: flow(getattr(core, "transcriber", None) or core, audio, **options))

    def pool(self, call: Callable[..., Flow[Any, Result]], /, *inputs: Any, **options: Any) -> Flow[Any, Result]:
        """`call` is `embed`, `classify` or `rerank`."""
        core = yield from self.core()
        if core.info.kind != "pooling":
            raise ModelError(f"{core.info.model} cannot {call.__name__}: it is a {core.info.kind} model")
        return (yield from call(core, *inputs, **options))

    def set_asleep(self, asleep: bool) -> None:
        core: Any = finish(self.core())
        if core.info.kind != "chat" or not hasattr(core, "sleep"):
            raise ModelError(f"{core.info.model} cannot sleep; close it to free its memory")
        (core.sleep if asleep else core.wake)()

    def close(self) -> None:
        self._closed = True
        if not self._core.exception():  # waits for a load under way
            self._core.result().close()

    def _load(self, model: str | PathLike[str], options: Mapping[str, Any]) -> None:
        try:
            self._core.set_result(open_core(model, **options))
        except BaseException as error:  # raised again by whatever needs the model
            self._core.set_exception(error)

    def _mapper(self, inputs: Any, checkpoint: Any, progress: Any, concurrency: int) -> Mapper:
        concurrency = whole("concurrency", concurrency, 1)
        return Mapper(
            inputs, concurrency=concurrency, checkpoint=checkpoint, progress=progress, asynchronous=self._asynchronous
        )

    def _with_core(self, work: Callable[[Core], Flow[Item, Result]]) -> Flow[Item, Result]:
        return (yield from work((yield from self.core())))
