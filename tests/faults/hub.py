"""The few routes of the Hugging Face hub that its client needs, on loopback, for one model."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

NAME = "someone/tiny"


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.revisions, self.latest = {}, None
        self.broken, self.slow = set(), set()  # files of which it sends half, and then hangs up or trickles
        self.unheld = None  # a commit that it calls the latest and cannot list, as a mirror may
        self.refusal = None  # a status and headers with which it answers everything
        self.asked, self.sent = [], []
        self.trickling, self.closing = threading.Event(), threading.Event()

    def publish(self, folder):
        files = {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}
        self.latest = hashlib.sha1(b"".join(files.values())).hexdigest()
        self.revisions[self.latest] = files


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        hub, parts = self.server, self.path.partition("?")[0].split("/")
        hub.asked.append(self.path)
        commit = next((part for part in parts if part in hub.revisions), hub.latest)
        files = hub.revisions[commit]
        if hub.refusal:
            self.answer(b"", status=hub.refusal[0], **hub.refusal[1])
        elif "tree" in parts and hub.unheld in parts:
            self.answer(b"", status=404)
        elif "tree" in parts:
            listed = [entry(name, data) for name, data in files.items()]
            self.answer(json.dumps(listed).encode())
        elif parts[1:3] == ["api", "models"]:
            siblings = [{"rfilename": name} for name in files]
            self.answer(json.dumps({"id": NAME, "sha": hub.unheld or commit, "siblings": siblings}).encode())
        elif (name := "/".join(parts[5:])) in files:
            listed = entry(name, files[name])
            headers = {"X-Repo-Commit": commit, "ETag": f'"{listed.get("lfs", listed)["oid"]}"'}
            if start := re.fullmatch(r"bytes=0-(\d+)", self.headers.get("Range", "")):
                self.answer(files[name][: int(start[1]) + 1], status=206, **headers)
            else:
                self.answer(files[name], name, **headers)
        else:
            self.answer(b"", status=404, **{"X-Repo-Commit": commit, "X-Error-Code": "EntryNotFound"})

    do_HEAD = do_GET

    def answer(self, data, name=None, status=200, **headers):
        self.send_response(status)
        for header, value in (headers | {"Content-Length": len(data)}).items():
            self.send_header(header, value)
        self.end_headers()
        if self.command == "HEAD":
            return
        hub = self.server
        if name not in hub.broken | hub.slow:
            hub.sent += [name] if name else []
            self.wfile.write(data)
            return
        with suppress(OSError):
            self.wfile.write(data[: len(data) // 2])
            while name in hub.slow and not hub.closing.wait(0.05):
                self.wfile.write(b"\0")
                hub.trickling.set()


def entry(name, data):
    large = {"lfs": {"oid": hashlib.sha256(data).hexdigest(), "size": len(data), "pointerSize": 130}}
    listed = {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
    return listed | (large if name.endswith((".safetensors", ".gguf")) else {})


@contextmanager
def running_hub():
    with Hub() as hub:
        thread = threading.Thread(target=hub.serve_forever, args=[0.01])
        thread.start()
        try:
            yield hub
        finally:
            hub.closing.set()
            hub.shutdown()
            thread.join()
