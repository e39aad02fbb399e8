"""Fetches media, detects its type from its bytes, and turns it into a model's input.

From the bottom up: `io` (bytes, limits, isolated decoders), `image`, `sources` (paths and URLs to bytes), `audio`,
`video` and `document`, then `content` (`load`, the entry point) and `families` (each model's preprocessor).
"""

from treadle_multimodal.arrays import EmbeddingRows
from treadle_multimodal.audio.sound import Sound
from treadle_multimodal.content import Loaded, data_url, load, locate_item
from treadle_multimodal.document.parts import CompoundDocument
from treadle_multimodal.document.pdf.file import Page
from treadle_multimodal.document.reading import read_pages
from treadle_multimodal.families import preprocessor_for
from treadle_multimodal.image.picture import Picture
from treadle_multimodal.io.file_bytes import Content
from treadle_multimodal.io.policy import MediaPolicy
from treadle_multimodal.preprocess import Plan, Preprocessor
from treadle_multimodal.sources import fetch, locate
from treadle_multimodal.video.frames import Clip

__all__ = [
    "Clip",
    "CompoundDocument",
    "Content",
    "EmbeddingRows",
    "Loaded",
    "MediaPolicy",
    "Page",
    "Picture",
    "Plan",
    "Preprocessor",
    "Sound",
    "data_url",
    "fetch",
    "load",
    "locate",
    "locate_item",
    "preprocessor_for",
    "read_pages",
]
