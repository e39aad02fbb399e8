"""A subprocess for native compiling that could hang or crash. It speaks in lines of JSON, and is killed when late."""

from __future__ import annotations

import atexit
import json
import os
import subprocess
import sys
from contextlib import suppress
from threading import Lock, Timer
from typing import Any

import numpy as np

from treadle_engine.grammar.lark import Written
from treadle_engine.grammar.limits import Clock
from treadle_engine.grammar.vocabulary import SPECIAL, Vocabulary
from treadle_types.errors import SchemaError

_START_S = 120.0  # importing a matcher is not the grammar's fault, and does not count against its time
_IDLE_S = 30.0


class Worker:
    """Starts when first needed, does one job at a time, and ends when idle."""

    def __init__(self) -> None:
        self._lock = Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._holds: tuple[str, Vocabulary] | None = None
        self._idle: Timer | None = None

    def compile(self, matcher: str, grammar: Written, vocabulary: Vocabulary, clock: Clock) -> str:
        """xgrammar's result, serialized. llguidance's cannot be sent: this only shows that it is safe to repeat."""
        seconds = clock.left()
        with self._lock:
            if self._idle:
                self._idle.cancel()
            if self._process is None or self._process.poll() is not None:
                self._stop()
                path = os.pathsep.join(entry for entry in sys.path if entry)
                self._process = subprocess.Popen(
                    [sys.executable, "-P", "-m", __name__],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.DEVNULL,
                    env=os.environ | {"PYTHONPATH": path},
                    start_new_session=True,
                )
            try:
                if self._holds != (matcher, vocabulary):
                    self._holds = None
                    self._ask(
                        [matcher, _spellings(matcher, vocabulary)], _START_S, SchemaError(f"{matcher} did not load")
                    )
                    self._holds = matcher, vocabulary
                return self._ask(grammar, seconds, clock.limits.too_slow())
            finally:
                self._idle = _later(_IDLE_S, self.close)

    def _ask(self, message: Any, seconds: float, late: SchemaError) -> str:
        process = self._process
        assert process and process.stdin and process.stdout
        killed: list[None] = []
        watch = _later(seconds, lambda: (killed.append(None), process.kill()))  # type: ignore[func-returns-value]
        line = b""
        with suppress(OSError):
            process.stdin.write(json.dumps(message).encode() + b"\n")
            process.stdin.flush()
            line = process.stdout.readline()
        watch.cancel()
        if killed or not line.endswith(b"\n"):
            self._stop()
            raise late if killed else SchemaError("the grammar crashed the process that compiled it")
        error, result = json.loads(line)
        if error:
            raise SchemaError(error)
        return str(result)

    def _stop(self) -> None:
        process, self._process, self._holds = self._process, None, None
        if process:
            with suppress(OSError), process:
                process.kill()

    def close(self) -> None:
        with self._lock:
            self._stop()

    def kill(self) -> None:
        if process := self._process:
            process.kill()


def _later(seconds: float, action: Any) -> Timer:
    timer = Timer(seconds, action)
    timer.daemon = True
    timer.start()
    return timer


def _spellings(matcher: str, vocabulary: Vocabulary) -> list[str]:
    """llguidance's compiling does not depend on the longer tokens, and it is quicker to start without them."""
    every = matcher == "xgrammar"
    return [s.hex() if every or len(s) == 1 or s.startswith(SPECIAL) else "" for s in vocabulary.spellings[:-1]]


def _serve() -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever the libraries print stays out of the answers
    for line in sys.stdin.buffer:
        first, second = json.loads(line)
        answer = ["", ""]
        try:
            if isinstance(second, list):
                matcher, vocabulary = first, Vocabulary([*map(bytes.fromhex, second)], {}, (), lambda _: [])
                module = __import__(f"treadle_engine.grammar.with_{matcher}", fromlist=["tokenizer"])
                vocabulary.built(module.tokenizer)
            elif matcher == "xgrammar":
                answer[1] = module.compile_serialized(Written(first, second), vocabulary)
            else:
                module.start(Written(first, second), vocabulary).fill_mask(np.empty(vocabulary.words, np.int32))
        except (SchemaError, ImportError) as error:
            answer[0] = str(error)
        print(json.dumps(answer), file=answers, flush=True)


# One for each matcher, so that neither is loaded twice and a slow xgrammar job holds up no other kind.
WORKERS = {"llguidance": Worker(), "xgrammar": Worker()}
for _worker in WORKERS.values():
    atexit.register(_worker.kill)

if __name__ == "__main__":
    _serve()
