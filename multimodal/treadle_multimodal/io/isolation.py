"""Runs decoders where a hang or a crash on outside input costs one request and not the server.

A worker is sent a pickled call, which is ours, and answers in JSON and raw arrays, because what has read outside input
is not trusted.
"""

from __future__ import annotations

import contextlib
import json
import math
import pickle
import resource
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, BinaryIO

import numpy as np

from treadle_multimodal.io.policy import MediaPolicy, one_line
from treadle_types.errors import MediaError
from treadle_types.system.children import Child, answer_channel

KEPT_IDLE = 4
START_SECONDS = 60.0

_idle: list[_Worker] = []


def decoded(policy: MediaPolicy, name: str, decoder: Callable[..., Iterable[Any]], *args: Any) -> Iterator[Any]:
    """What `decoder(*args)` yields, as it is asked for. That is a module's function, and yields JSON data or arrays."""
    if not policy.isolated:
        yield from decoder(*args)
        return
    worker = _take()
    try:
        yield from worker.run(policy, name, decoder, args)
    finally:
        if worker.is_free and len(_idle) < KEPT_IDLE:
            _idle.append(worker)
        else:
            worker.stop()


def _take() -> _Worker:
    while True:
        try:
            worker = _idle.pop()
        except IndexError:
            return _Worker()
        if worker.process.poll() is None:
            return worker
        worker.stop()


class _Worker(Child):
    def __init__(self) -> None:
        super().__init__(__name__)
        self.is_free = self._has_started = False

    def run(self, policy: MediaPolicy, name: str, decoder: object, args: object) -> Iterator[Any]:
        assert self.process.stdin
        self.is_free = False
        if not self._has_started:
            with self._watched(START_SECONDS, name):
                self._has_started = bool(self._read())
        with self._watched(policy.decode_timeout, name):
            pickle.dump((policy, name, decoder, args), self.process.stdin)
            self.process.stdin.flush()
        while True:
            with self._watched(policy.decode_timeout, name):
                kind, value = self._read()
            if kind != "item":
                break
            yield value
        self.is_free = True
        if kind == "error":
            raise MediaError(str(value))

    def _read(self) -> tuple[str, Any]:
        answers: Any = self.process.stdout
        kind, value = json.loads(answers.readline())
        if kind != "array":
            return kind, value
        dtype, shape = np.dtype(value[0]), value[1]
        data = bytearray(math.prod(shape) * dtype.itemsize)
        return "item", np.frombuffer(memoryview(data)[: answers.readinto(data)], dtype).reshape(shape)

    @contextlib.contextmanager
    def _watched(self, seconds: float, name: str) -> Iterator[None]:
        with self.killed_after(seconds) as late:
            try:
                yield
            except (OSError, ValueError, TypeError) as error:
                slow = f"took longer to decode than the limit of {seconds:g} s"
                raise MediaError(f"{name} {slow if late.is_set() else 'crashed its decoder'}") from error


def _send(answers: BinaryIO, kind: str, value: Any = None) -> None:
    if isinstance(value, np.ndarray):
        answers.write(json.dumps(["array", [value.dtype.str, value.shape]]).encode() + b"\n")
        answers.write(value.reshape(-1).view(np.uint8).data if value.flags.c_contiguous else value.tobytes())
    else:
        answers.write(json.dumps([kind, value]).encode() + b"\n")
    answers.flush()


def _answer(answers: BinaryIO, policy: MediaPolicy, name: str, decoder: Any, args: Any) -> None:
    memory = (1 << 30) + 2 * policy.max_bytes + 16 * policy.max_pixels
    with contextlib.suppress(ValueError):  # the system's own limit is lower
        resource.setrlimit(resource.RLIMIT_DATA, (memory, resource.getrlimit(resource.RLIMIT_DATA)[1]))
    try:
        for item in decoder(*args):
            _send(answers, "item", item)
    except Exception as error:
        message = str(error) if isinstance(error, MediaError) else f"cannot decode {name}: {one_line(error)}"
        _send(answers, "error", message)
    else:
        _send(answers, "end")


def serve() -> None:
    answers = answer_channel()
    _send(answers, "ready")
    with contextlib.suppress(EOFError):
        while True:
            _answer(answers, *pickle.load(sys.stdin.buffer))
