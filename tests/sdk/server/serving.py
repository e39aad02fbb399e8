"""A real server on loopback, in a thread or as the command, and a core that a test steers by hand."""

import queue
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx
import openai
from prometheus_client.parser import text_string_to_metric_families

from treadle.cores import Job, Update
from treadle.server.running import Server
from treadle.server.settings import ServerSettings
from treadle.testing import Scripted

HELLO = [{"role": "user", "content": "Hello"}]
PATIENCE = 20  # seconds, after which a test has hung


class Served:
    def __init__(self, url, core=None):
        self.url, self.core = url, core
        self.client = openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0, timeout=300)
        self.http = httpx.Client(base_url=url, trust_env=False, timeout=PATIENCE)

    def create(self, **fields):
        return self.client.chat.completions.create(**{"model": "m", "messages": HELLO, **fields})

    def post(self, **fields):
        return self.http.post("/v1/chat/completions", json={"model": "m", "messages": HELLO, **fields})

    def metric(self, name, **labels):
        """The sum of the samples that have these labels."""
        samples = (
            s for family in text_string_to_metric_families(self.http.get("/metrics").text) for s in family.samples
        )
        return sum(s.value for s in samples if s.name == f"treadle_{name}" and labels.items() <= s.labels.items())

    def close(self):
        self.client.close()
        self.http.close()


@contextmanager
def serving(core, others=None, api_key=(), **settings):
    """`core` answers to "m". A list is a script."""
    core = Scripted(core) if isinstance(core, list) else core
    settings["keys"] = [api_key] if isinstance(api_key, str) else api_key
    with socket.socket(proto=socket.IPPROTO_TCP) as listener, TemporaryDirectory() as folder:
        server = Server({"m": core, **(others or {})}, ServerSettings(**{"data_folder": Path(folder), **settings}))
        listener.bind(("127.0.0.1", 0))
        listener.listen()
        served = Served(f"http://127.0.0.1:{listener.getsockname()[1]}", core)
        served.server = server
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            served.http.get("/health").raise_for_status()
            yield served
        finally:
            served.close()
            server.should_exit = True
            thread.join()


def interruptible(command, **options):
    """A process that hears Ctrl-C even when the tests run as a background job, which would pass on its deafness."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        return subprocess.Popen(command, **options)
    finally:
        signal.signal(signal.SIGINT, before)


def eventually(condition, seconds=PATIENCE):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@contextmanager
def serve_command(*arguments, **options):
    """Gives the server and its process."""
    command = [sys.executable, "-m", "treadle", "serve", *map(str, arguments), "--port", "0"]
    with interruptible(command, stderr=subprocess.PIPE, text=True, **options) as process:
        try:
            log = ""
            while not (found := re.search(r"serving .* at (http://\S+)/v1", log)):
                line = process.stderr.readline()
                assert line, log
                log += line
            served = Served(found[1])
            yield served, process
            served.close()
        finally:
            process.kill()


class Steered:
    """Admits each request, and leaves the rest of its job to the test."""

    info = Scripted.info
    identity = "steered"

    def __init__(self):
        self.jobs = queue.Queue()
        self.cancelled = threading.Event()

    def submit(self, request):
        job = Job()
        job.on_cancel(self.cancelled.set)
        job.put(Update(0))
        self.jobs.put(job)
        return job

    def next_job(self):
        return self.jobs.get(timeout=PATIENCE)

    def close(self):
        pass


class Replay(Steered):
    """Answers every request with the same updates, and then perhaps an error."""

    def __init__(self, *updates, error=None):
        super().__init__()
        self.updates, self.error = updates, error

    def submit(self, request):
        job = super().submit(request)
        for update in self.updates:
            job.put(update, last=update is self.updates[-1] and not self.error)
        if self.error:
            job.fail(self.error)
        return job
