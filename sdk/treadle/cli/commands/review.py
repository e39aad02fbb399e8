"""`treadle review`: serve the page for checking a job's records, until stopped."""

import html
import os
import secrets
import signal
import sys
import tempfile
import threading
import webbrowser
from argparse import Namespace
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import uvicorn

from treadle.cli.console import notice
from treadle.cli.inputs import POLICY, check_flags
from treadle.cli.output.job import labels_path
from treadle.cli.output.results import ExtractOutput
from treadle.cli.ports import bind
from treadle.extraction.labels.files import TABLE_SUFFIXES
from treadle.flags.errors import UsageError
from treadle.review.access import LOOPBACK
from treadle.review.app import create_app
from treadle.review.documents import DocumentOpener
from treadle.review.job import ReviewJob


def run(args: Namespace) -> int:
    check_flags(args)
    results = ExtractOutput(args.results)
    if not results.records:
        raise UsageError(f"{args.results} has no records")
    labels, secret = _labels_path(args), secrets.token_urlsafe(16)
    job = ReviewJob(results, args.results, labels)
    app = create_app(job, DocumentOpener(POLICY, args.password, args.encoding), secret)
    config = uvicorn.Config(
        app,
        log_config=None,
        log_level="critical",
        lifespan="off",
        http="h11",
        ws="none",
        proxy_headers=False,
        timeout_graceful_shutdown=1,  # a browser holds a recording's response open
    )
    with bind(LOOPBACK, args.port) as listener, closing(job), ExitStack() as stack:
        for number in (signal.SIGTERM, signal.SIGHUP):  # end as Ctrl+C does, so that the job is closed
            signal.signal(number, signal.default_int_handler)
        listener.listen()
        address = f"http://{LOOPBACK}:{listener.getsockname()[1]}/{secret}/"
        notice(f"corrections are saved to {labels} and {args.results}; Ctrl+C stops")
        print(address, flush=True)
        if not args.no_browser and _has_desktop():
            _open_browser(address, stack)
        with suppress(KeyboardInterrupt):  # the usual way to end
            uvicorn.Server(config).run([listener])
    return 0


def _labels_path(args: Namespace) -> Path:
    """Checked now, so that the first correction is not the one to fail."""
    path: Path = args.labels or labels_path(args.results)
    if path.exists() and path.samefile(args.results):
        raise UsageError("--labels must be another file than RESULTS")
    if path.suffix.lower() in TABLE_SUFFIXES:
        raise UsageError(f"cannot save labels in {path}: they are JSON lines, so end its name in .jsonl")
    if not os.access(folder := path.resolve().parent, os.W_OK):
        raise UsageError(f"cannot save labels in {path}: {folder} is missing or read-only; choose another --labels")
    return path


def _has_desktop() -> bool:
    """Without one, `webbrowser` would start a text browser in this terminal."""
    return sys.platform == "darwin" or any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER")))


def _open_browser(address: str, stack: ExitStack) -> None:
    """By way of a private file, since other users can read the browser's command line."""
    file = stack.enter_context(tempfile.NamedTemporaryFile("w", prefix="treadle-review-", suffix=".html"))  # noqa: SIM115
    file.write(f'<!doctype html><meta http-equiv="refresh" content="0; url={html.escape(address)}">')
    file.flush()
    threading.Thread(target=webbrowser.open, args=[Path(file.name).as_uri()], daemon=True).start()
