"""Reading a media item through any chat core: local, served, remote, or one that has no reader of its own."""

import threading
from collections.abc import Callable
from functools import lru_cache, partial

from treadle.concurrency.flow import Task, Wait
from treadle.cores.loading import default_reader_name, open_core
from treadle.cores.reading.media_reader import MediaReader
from treadle.cores.reading.media_text import MediaText, ReadRequest
from treadle.types.job import Core, Job
from treadle_multimodal import MediaPolicy
from treadle_types.media import Media


def reading_flow(core: Core, item: Media, *, cache_scope: str = "") -> Task[MediaText]:
    """The words in an item, by the core's reader and transcriber and under its media policy.

    The core remembers the result within `cache_scope`, so a later request that holds the item does not read it again.
    """
    return (yield from _result(submit_read(core, ReadRequest(item, cache_scope))))


def reader_flow(reader: MediaReader, item: Media) -> Task[MediaText]:
    """As `reading_flow`, with a reader that belongs to no core."""
    return (yield from _result(_start_reading(lambda: reader, ReadRequest(item))))


def _result(job: Job) -> Task[MediaText]:
    with job:
        while True:
            yield Wait(partial(job.when_ready, each=False))
            for text in job.take():
                assert isinstance(text, MediaText)
                return text


def submit_read(core: Core, request: ReadRequest) -> Job:
    """A job whose only item is a `MediaText`."""
    submit: Callable[[ReadRequest], Job] | None = getattr(core, "submit_read", None)
    return submit(request) if submit else _start_reading(lambda: _default_reader(default_reader_name()), request)


def _start_reading(reader: Callable[[], MediaReader], request: ReadRequest) -> Job:
    """Read on a new thread, since a reader that is a vision model needs the shared worker threads itself."""
    job = Job()

    def read() -> None:
        try:
            job.put(reader().read(request.item, request.cache_scope, lambda: job.cancelled), last=True)
        except BaseException as error:  # raised again in the caller's thread
            job.fail(error)

    threading.Thread(target=read, name="treadle-read", daemon=True).start()
    return job


@lru_cache(maxsize=1)
def _default_reader(name: str) -> MediaReader:
    return MediaReader(name, MediaPolicy(), open_core)
