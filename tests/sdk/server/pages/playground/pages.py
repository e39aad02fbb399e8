"""Steps on the playground's page, and models for it."""

import io
import json
import mimetypes
import os
import subprocess
import sys
import zipfile
from dataclasses import replace

from tests.multimodal.samples import pdf
from tests.sdk.extraction.scripts import record_of
from tests.sdk.server.serving import Steered
from treadle.cores import Job
from treadle.cores.speech import Segment
from treadle.cores.speech.request import TranscriptUpdate
from treadle.testing import Scripted
from treadle_multimodal import load as load_media
from treadle_types.events import ToolCall

KEY = "secret"
HOSTILE = "<img src=x onerror=\"document.title='run'\"><b>bold</b> $HOME `id` \\n 'it' é🙂"
TICKET = {"customer": HOSTILE, "order": 12345678901234567890, "amount": 59.9, "topic": "billing"}
WEATHER = ToolCall("get_weather", {"city": "Lisbon", "unit": "celsius"})
BILL = pdf("Acme Ltd", "Total 12.50")
BILL_SCHEMA = record_of(seller={"type": "string"}, total={"type": "number"})
BILL_ANSWER = {"seller": "Acme Ltd", "total": "12.50"}


class Rescripted(Scripted):
    def answer(self, *script):
        Scripted.__init__(self, script)


class Ears(Steered):
    """A speech model that opens each recording, and hears its length."""

    info = replace(Scripted.info, kind="speech")

    def submit(self, request):
        job, seconds = Job(), load_media(request.audio).duration
        job.put(TranscriptUpdate(seconds))
        job.put(TranscriptUpdate(seconds, [Segment(f"{seconds:.0f} seconds", 0, seconds)], "en", last=True), last=True)
        return job


def zipped(files):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return file.getvalue()


def load(page, served):
    page.goto(served.url)
    page.wait_for_selector("#run:enabled")


def uploads(*files):
    """Playwright's form of `(name, bytes)` pairs."""
    return [{"name": name, "mimeType": mimetypes.guess_type(name)[0] or "", "buffer": data} for name, data in files]


def attach(page, *files):
    page.set_input_files("#picker", uploads(*files))


def ask_for_a_record(page, *files, schema=BILL_SCHEMA):
    page.fill("#message", "")
    page.fill("#schema", json.dumps(schema))
    attach(page, *files)


def type_over(page, selector, text):
    """For a number field, to which Playwright's `fill` only appends in Firefox."""
    page.fill(selector, "")
    page.keyboard.type(text)


def wait_for_status(page, status):
    page.wait_for_function("(wanted) => document.getElementById('status').textContent === wanted", arg=status)


def run(page, status):
    page.click("#run")
    wait_for_status(page, status)


def texts(page, selector):
    return page.locator(selector).all_text_contents()


def fields(page):
    return [row.locator("> span").all_text_contents() for row in page.locator(".field").all()]


def is_in_view(page, selector):
    """Whether a click at its middle would reach it, with no scrolling."""
    return page.locator(selector).evaluate("""(node) => {
        const { x, y, width, height } = node.getBoundingClientRect();
        return node.contains(document.elementFromPoint(x + width / 2, y + height / 2));
    }""")


def has_focus(locator):
    return locator.evaluate("(node) => node === document.activeElement")


def output_of(page, tab, folder):
    """Runs the Python or the curl tab."""
    command = [sys.executable if tab == "python" else "sh", "-c", page.text_content(f"#{tab}")]
    environment = os.environ | {"TREADLE_API_KEY": KEY, "no_proxy": "*"}
    return subprocess.check_output(command, cwd=folder, env=environment, text=True)
