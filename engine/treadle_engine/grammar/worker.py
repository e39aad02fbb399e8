"""A subprocess in which native compiling that could hang or crash is tried first. It is killed when late.

It speaks in lines of JSON: a vocabulary or a grammar in, an error message or "" out.
"""

from __future__ import annotations

import atexit
import importlib
import json
import os
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from threading import Event, Lock, Timer
from types import ModuleType

import numpy as np

from treadle_engine.grammar.lark import Written
from treadle_engine.grammar.limits import Clock
from treadle_engine.grammar.vocabulary import SPECIAL, Vocabulary
from treadle_types.errors import SchemaError

_START_S = 120.0  # importing a matcher is not the grammar's fault, and does not count against its time
_IDLE_S = 30.0


def matcher_module(matcher: str) -> ModuleType:
    return importlib.import_module(f"treadle_engine.grammar.with_{matcher}")


class Worker:
    """Starts when first needed, does one job at a time, and ends when idle."""

    def __init__(self, matcher: str) -> None:
        self._matcher = matcher
        self._lock = Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._holds: Vocabulary | None = None
        self._idle: Timer | None = None
        atexit.register(self._kill)

    def rehearse(self, grammar: Written, vocabulary: Vocabulary, clock: Clock) -> None:
        """If this returns, it is safe to compile the grammar in this process."""
        seconds = clock.left()
        with self._lock:
            if self._idle:
                self._idle.cancel()
            try:
                if self._process is None or self._process.poll() is not None:
                    self._start()
                if self._holds is not vocabulary:
                    # Compiling does not depend on the longer tokens, and it is quicker to start without them.
                    kept = [s.hex() if len(s) == 1 or s[:1] == SPECIAL else "" for s in vocabulary.spellings[:-1]]
                    self._ask({"spellings": kept}, _START_S, SchemaError(f"{self._matcher} did not load in time"))
                    self._holds = vocabulary
                self._ask(grammar._asdict(), seconds, clock.limits.too_slow())
            finally:
                self._idle = _later(_IDLE_S, self._retire)

    def _start(self) -> None:
        self._stop()
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, self._matcher],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
        )

    def _ask(self, message: object, seconds: float, late: SchemaError) -> None:
        process, expired, line = self._process, Event(), b""
        assert process and process.stdin and process.stdout

        def expire() -> None:
            expired.set()
            process.kill()

        watch = _later(seconds, expire)
        try:
            with suppress(OSError):
                process.stdin.write(json.dumps(message).encode() + b"\n")
                process.stdin.flush()
                line = process.stdout.readline()
        finally:
            watch.cancel()
            if failed := expired.is_set() or not line.endswith(b"\n"):
                self._stop()
        if failed:
            raise late if expired.is_set() else SchemaError("the grammar crashed the process that compiled it")
        if error := json.loads(line):
            raise SchemaError(error)

    def _stop(self) -> None:
        process, self._process, self._holds = self._process, None, None
        if process:
            with suppress(OSError), process:
                process.kill()

    def _retire(self) -> None:
        with self._lock:
            self._stop()

    def _kill(self) -> None:
        if process := self._process:
            process.kill()


def _later(seconds: float, action: Callable[[], None]) -> Timer:
    timer = Timer(seconds, action)
    timer.daemon = True
    timer.start()
    return timer


def _serve(matcher: str) -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever the libraries print stays out of the answers
    for message in map(json.loads, sys.stdin.buffer):
        answer = ""
        try:
            if "spellings" in message:
                vocabulary = Vocabulary([*map(bytes.fromhex, message["spellings"])], {}, (), lambda _: [])
                vocabulary.built(matcher_module(matcher).tokenizer)
            else:
                constraint = matcher_module(matcher).start(Written(**message), vocabulary)
                constraint.fill_mask(np.empty(vocabulary.words, np.int32))
        except (SchemaError, ImportError) as error:
            answer = str(error)
        print(json.dumps(answer), file=answers, flush=True)


WORKERS = {matcher: Worker(matcher) for matcher in ("llguidance", "xgrammar")}

if __name__ == "__main__":
    _serve(sys.argv[1])
