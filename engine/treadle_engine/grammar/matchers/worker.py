"""A subprocess in which native compiling that could hang or crash is tried first. It is killed when late.

It speaks in lines of JSON: a vocabulary or a grammar in, an error message or "" out.
"""

import importlib
import json
import os
import sys
from contextlib import suppress
from threading import Lock, Timer
from types import ModuleType

import numpy as np

from treadle_engine.grammar.limits import CompileClock
from treadle_engine.grammar.matchers.lark import LarkGrammar
from treadle_engine.grammar.vocabulary import SPECIAL, Vocabulary
from treadle_types.errors import SchemaError
from treadle_types.system.children import Child, call_later, take_stdout

_START_S = 120.0  # importing a matcher is not the grammar's fault, and does not count against its time
_IDLE_S = 30.0


def matcher_module(matcher: str) -> ModuleType:
    return importlib.import_module(f"treadle_engine.grammar.matchers.with_{matcher}")


class CompileProcess:
    """Starts when first needed, does one job at a time, and ends when idle."""

    def __init__(self, matcher: str) -> None:
        self._matcher = matcher
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._lock = Lock()
        self._child: Child | None = None
        self._vocabulary: Vocabulary | None = None
        self._idle: Timer | None = None

    def trial_compile(self, grammar: LarkGrammar, vocabulary: Vocabulary, clock: CompileClock) -> None:
        """Compiles the grammar in the subprocess. If this returns, it is safe to compile in this process too."""
        seconds = clock.left()
        with self._lock:
            if self._idle:
                self._idle.cancel()
            try:
                if self._child is None or self._child.process.poll() is not None:
                    self._stop()
                    self._child = Child(__name__, self._matcher)
                if self._vocabulary is not vocabulary:
                    # Compiling does not depend on the longer tokens, and it is quicker to start without them.
                    kept = [s.hex() if len(s) == 1 or s[:1] == SPECIAL else "" for s in vocabulary.spellings[:-1]]
                    self._ask({"spellings": kept}, _START_S, SchemaError(f"{self._matcher} did not load in time"))
                    self._vocabulary = vocabulary
                self._ask(grammar._asdict(), seconds, clock.limits.too_slow())
            finally:
                self._idle = call_later(_IDLE_S, self._stop_when_idle)

    def _ask(self, message: object, seconds: float, late: SchemaError) -> None:
        assert self._child
        process, line = self._child.process, b""
        assert process.stdin and process.stdout
        try:
            with self._child.killed_after(seconds) as expired, suppress(OSError):
                process.stdin.write(json.dumps(message).encode() + b"\n")
                process.stdin.flush()
                line = process.stdout.readline()
            if expired.is_set() or not line.endswith(b"\n"):
                raise late if expired.is_set() else SchemaError("the grammar crashed the process that compiled it")
        except BaseException:  # Ctrl-C too, or the next grammar would get this one's answer
            self._stop()
            raise
        if error := json.loads(line):
            raise SchemaError(error)

    def _stop(self) -> None:
        child, self._child, self._vocabulary = self._child, None, None
        if child:
            child.stop()

    def _stop_when_idle(self) -> None:
        with self._lock:
            self._stop()


def serve(matcher: str) -> None:
    """The subprocess's loop: compiles each grammar that arrives on standard input."""
    answers = take_stdout()
    for message in map(json.loads, sys.stdin.buffer):
        answer = ""
        try:
            if "spellings" in message:
                vocabulary = Vocabulary([*map(bytes.fromhex, message["spellings"])], {}, (), lambda _: [])
                vocabulary.built(matcher_module(matcher).tokenizer)
            else:
                constraint = matcher_module(matcher).start(LarkGrammar(**message), vocabulary)
                constraint.fill_mask(np.empty(vocabulary.words, np.int32))
        except (SchemaError, ImportError) as error:
            answer = str(error)
        answers.write(json.dumps(answer).encode() + b"\n")
        answers.flush()


WORKERS = {matcher: CompileProcess(matcher) for matcher in ("llguidance", "xgrammar")}
