"""Compile grammars for one model: off the step loop, once each, under a time limit."""

from __future__ import annotations

import dataclasses
import hashlib
from collections import OrderedDict
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from threading import Lock
from typing import TYPE_CHECKING

from treadle_engine.grammar.constraint import Constraint
from treadle_engine.grammar.limits import GrammarLimits
from treadle_engine.grammar.program import Program, compile_grammar
from treadle_engine.grammar.vocabulary import Vocabulary
from treadle_types.errors import SchemaError, ServerError
from treadle_types.grammar import Node

if TYPE_CHECKING:
    from treadle_engine.tokenizer import Tokenizer

_THREADS = 4  # so that a few slow grammars hold up no others
_MAX_PROGRAMS, _MAX_BYTES = 256, 128 << 20  # in the cache


class GrammarCompiler:
    """Compiles grammars on background threads, and keeps the recent ones in an LRU cache."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_ids: Iterable[int]) -> None:
        self._limits = GrammarLimits()
        self._threads = ThreadPoolExecutor(_THREADS, "treadle-grammar")
        self._vocabulary = self._threads.submit(_prepare, tokenizer, vocab_size, tuple(eos_ids))
        self._lock = Lock()
        self._programs: OrderedDict[bytes, Future[Program]] = OrderedDict()

    def compile(self, node: Node) -> Future[Constraint]:
        """A future of a fresh constraint, or of a `SchemaError`. It is done at once if the grammar is cached."""
        result: Future[Constraint] = Future()

        def deliver(program: Future[Program]) -> None:
            if result.set_running_or_notify_cancel():
                if error := ServerError("the model was closed") if program.cancelled() else program.exception():
                    result.set_exception(error)
                else:
                    result.set_result(program.result().start())

        try:
            key = _digest(node, {})
        except RecursionError:
            result.set_exception(SchemaError("the grammar is nested too deeply"))
            return result
        with self._lock:
            if key not in self._programs:
                self._programs[key] = self._threads.submit(self._build, key, node)
            self._programs.move_to_end(key)
            program = self._programs[key]
        program.add_done_callback(deliver)
        return result

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        with self._lock:
            self._programs.clear()

    def _build(self, key: bytes, node: Node) -> Program:
        try:
            program = compile_grammar(node, self._vocabulary.result(), self._limits)
        except BaseException:
            with self._lock:  # a failure is not kept: it may have been the machine that was slow
                self._programs.pop(key, None)
            raise
        # Cache a new future: the old one's callbacks would keep the waiting requests and their media alive.
        kept: Future[Program] = Future()
        kept.set_result(program)
        with self._lock:
            done = {old: p.result().weight() for old, p in self._programs.items() if p.done() and not p.cancelled()}
            total = sum(done.values()) + program.weight()
            for old, weight in done.items():
                if total > _MAX_BYTES or len(self._programs) > _MAX_PROGRAMS:
                    del self._programs[old]
                    total -= weight
            if key in self._programs:  # unless it has been closed
                self._programs[key] = kept
        return program


def _prepare(tokenizer: Tokenizer, vocab_size: int, eos_ids: tuple[int, ...]) -> Vocabulary:
    from treadle_engine.grammar.matchers import with_llguidance

    vocabulary = Vocabulary.of(tokenizer, vocab_size, eos_ids)
    vocabulary.built(with_llguidance.tokenizer)
    return vocabulary


def _digest(part: object, known: dict[int, bytes]) -> bytes:
    """A hash of a grammar tree. Unlike `hash` and `==`, it visits a shared subtree only once."""
    if id(part) not in known:
        if dataclasses.is_dataclass(part) or isinstance(part, tuple):
            inner = part if isinstance(part, tuple) else [getattr(part, f.name) for f in dataclasses.fields(part)]
            content = b"".join([_digest(item, known) for item in inner])
        else:
            content = str(part).encode(errors="surrogatepass")
        known[id(part)] = hashlib.sha256(type(part).__name__.encode() + b":" + content).digest()
    return known[id(part)]
