"""Loads a request's media before rendering, and converts pages and sound to text if the model needs that."""

from collections.abc import Callable, Mapping

from treadle.cores.reading.media_reader import LoadedItem, MediaReader
from treadle.cores.reading.results import check_cancelled
from treadle.cores.reading.transcripts import timed_lines
from treadle.render.prompt import OpenedMedia
from treadle.types.request import Request
from treadle_multimodal import CompoundDocument
from treadle_types.media import Media


class MediaLoader:
    """Loads every item of a request before it converts any, so that a bad file is refused before the slow work."""

    def __init__(self, media_reader: MediaReader, sees: bool) -> None:
        self._media_reader, self._sees = media_reader, sees

    def load(self, request: Request, cancelled: Callable[[], bool]) -> dict[Media, LoadedItem]:
        self._media_reader.policy.check_items(len(request.media))
        files = {}
        for item in request.media:
            check_cancelled(cancelled)
            files[item] = self._media_reader.load(item, request.cache_scope)
        return files

    def needs_reader(self, files: Mapping[Media, LoadedItem]) -> bool:
        return not self._sees and any(map(self._media_reader.needs_reader, files.values()))

    def opened(self, request: Request, files: Mapping[Media, LoadedItem], cancelled: Callable[[], bool]) -> Request:
        """Return the request with each item replaced by its loaded form, with any text or transcript."""
        reader, scope = self._media_reader, request.cache_scope

        def open_item(item: Media) -> OpenedMedia:
            file, contents = files[item], None
            if isinstance(file.loaded, list | CompoundDocument) and not self._sees and reader.reader_name != "none":
                contents = reader.contents(file.loaded, scope, cancelled)
            segments = reader.segments(file, scope, cancelled)
            transcript = None if segments is None else timed_lines(segments)
            return OpenedMedia(item, file.content.name, file.loaded, transcript, contents)

        return request.with_media(open_item)
