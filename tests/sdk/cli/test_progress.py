"""A command that is slow on one input still shows that it is getting on."""

import threading

import pytest

from treadle.cli import console
from treadle.concurrency import progress
from treadle.cores import Job
from treadle.testing import Scripted


@pytest.mark.parametrize(
    ("command", "line"),
    [
        ("extract a.txt --schema s.json -m any", "0 of 1 files; reading the prompt ["),
        ("chat Hello", "stream: reading the prompt ["),
    ],
)
def test_a_log_gets_lines_before_the_first_result(treadle, monkeypatch, command, line):
    monkeypatch.setattr(progress, "REFRESH_SECONDS", 0.005)
    monkeypatch.setattr(progress, "SECONDS_BEFORE_STATUS_LINE", 0)
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LOG_LINES", 0)
    submit, shown = Scripted.submit, threading.Event()

    def submit_once_shown(self, request):
        job, updates = Job(), submit(self, request).take()

        def answer():
            shown.wait(30)
            for update in updates:
                job.put(update, last=update is updates[-1])

        threading.Thread(target=answer).start()
        return job

    monkeypatch.setattr(Scripted, "submit", submit_once_shown)
    monkeypatch.setattr(console, "printable", lambda text: (line in text and shown.set()) or text)
    ran = treadle(command, {"shop": "A"})
    assert ran.status == 0 and line in ran.err
