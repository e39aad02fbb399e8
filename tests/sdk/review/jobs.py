"""Small jobs to review, and the page's server for them."""

import json
import socket
import threading
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx
import uvicorn

from treadle.cli.output.results import ExtractOutput
from treadle.review.app import create_app
from treadle.review.documents import DocumentOpener
from treadle.review.job import ReviewJob
from treadle_multimodal import MediaPolicy

MARKUP = "<img src=x onerror=\"document.title='run'\"><b>bold</b> é🙂"
SCHEMA = {
    "type": "object",
    "properties": {
        "number": {"type": "string"},
        "date": {"type": ["string", "null"], "format": "date"},
        "account": {"type": "integer"},
        "total": {"type": "number"},
        "paid": {"type": "boolean"},
        "currency": {"enum": ["EUR", "USD", None]},
        "items": {
            "type": "array",
            "items": {
                "type": "object",
                "properties": {"name": {"type": "string"}, "price": {"type": "number"}},
                "required": ["name", "price"],
            },
        },
    },
    "required": ["number", "total"],
}


def line(file, data, review=None, **sources):
    """A line of `treadle extract`. Each keyword is a field's name, with its one source."""
    by_pointer = {f"/{name}": [source] for name, source in sources.items()}
    return {"file": file, "data": data, "sources": by_pointer, "review": review or {}, "notices": []}


def write_lines(path, lines):
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


@dataclass
class Served:
    url: str
    http: httpx.Client
    folder: Path

    @property
    def labels(self):
        return read_lines(self.folder / "labels.jsonl")

    @property
    def results(self):
        return read_lines(self.folder / "out.jsonl")


@contextmanager
def serving(folder, lines=None, schema=None, **options):
    """Reviews `lines`, or else the out.jsonl that is in the folder."""
    path = folder / "out.jsonl"
    results = ExtractOutput(write_lines(path, lines) if lines else path)
    results.schema = schema
    app = create_app(
        ReviewJob(results, path, folder / "labels.jsonl"), DocumentOpener(MediaPolicy(), **options), "secret"
    )
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, lifespan="off", timeout_graceful_shutdown=1))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/secret/"
        try:
            with httpx.Client(base_url=url, trust_env=False, timeout=60) as http:
                yield Served(url, http, folder)
        finally:
            server.should_exit = True
            thread.join()
