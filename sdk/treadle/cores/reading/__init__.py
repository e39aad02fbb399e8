"""The words in a file: a document's text with its boxes, or a recording's transcript with its times."""

from treadle.cores.reading.media_reader import MediaReader
from treadle.cores.reading.media_text import MediaText
from treadle_multimodal.document.contents import Contents, PageText, PageWord

__all__ = ["Contents", "MediaReader", "MediaText", "PageText", "PageWord"]
