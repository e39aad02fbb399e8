"""Small documents with known words, and a reader that counts its work."""

import io
import threading

import PIL.Image
import PIL.ImageDraw
import PIL.ImageFont

from tests.multimodal.samples import saved
from treadle.concurrency.flow import finish
from treadle.concurrency.progress import with_listener
from treadle.cores.reading import media_reader
from treadle.cores.reading.readers import LazyReader
from treadle.cores.reading.results import check_cancelled
from treadle.reading.jobs import reading_flow
from treadle_multimodal.document.contents import PageWord, Recognition


def printed(text):
    """A picture of one line, at the top left."""
    picture = PIL.Image.new("RGB", (480, 240), "white")
    PIL.ImageDraw.Draw(picture).text((30, 30), text, "black", PIL.ImageFont.load_default(36))
    return picture


def scan(*texts, format="PDF"):
    first, *rest = map(printed, texts)
    return saved(first, format, save_all=True, append_images=rest)


def named(data, name):
    file = io.BytesIO(data)
    file.name = name
    return file


class CountingReader:
    """Finds the word "page1" in the first picture that it is given, "page2" in the second, and so on."""

    def __init__(self, monkeypatch):
        self.pages = self.at_work = self.most_at_work = 0
        self.started, self.may_finish = threading.Event(), threading.Event()
        self.may_finish.set()
        monkeypatch.setattr(media_reader, "open_reader", lambda name, _: LazyReader("counting", lambda: self))

    def recognize(self, picture):
        self.pages += 1
        self.at_work += 1
        self.most_at_work = max(self.most_at_work, self.at_work)
        word = PageWord(f"page{self.pages}", [0.1, 0.1, 0.4, 0.2])
        self.started.set()
        assert self.may_finish.wait(20)
        self.at_work -= 1
        return Recognition([word], notices=["the reader has a doubt"])

    def close(self):
        pass


def read_media(core, item, cancelled=lambda: False):
    return finish(with_listener(reading_flow(core, item), lambda status: check_cancelled(cancelled)))
