"""Runs decoders in subprocesses, so that a hang or a crash costs one request and not the server.

A call is sent as a pickle. Results come back as JSON and raw arrays, never as pickles, because a process that has
parsed untrusted input may be compromised.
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
from treadle_types.system.children import Child, take_stdout
from treadle_types.system.freed_memory import release_freed_memory

MAX_IDLE_WORKERS = 4
START_SECONDS = 60.0

_idle: list[_DecoderProcess] = []


def run_decoder(policy: MediaPolicy, name: str, decoder: Callable[..., Iterable[Any]], *args: Any) -> Iterator[Any]:
    """Lazily yields the items of `decoder(*args)`, from a subprocess if the policy is `isolated`.

    `decoder` must be a module-level function that yields JSON data or arrays. `name` is the file's name in errors.
    """
    if not policy.isolated:
        yield from decoder(*args)
        return
    worker = _acquire_worker()
    try:
        yield from worker.run(policy, name, decoder, args)
    finally:
        if worker.is_free and len(_idle) < MAX_IDLE_WORKERS:
            _idle.append(worker)
        else:
            worker.stop()


def _acquire_worker() -> _DecoderProcess:
    while True:
        try:
            worker = _idle.pop()
        except IndexError:
            return _DecoderProcess()
        if worker.process.poll() is None:
            return worker
        worker.stop()


class _DecoderProcess(Child):
    def __init__(self) -> None:
        super().__init__(__name__)
        self.is_free = self._has_started = False

    def run(self, policy: MediaPolicy, name: str, decoder: object, args: object) -> Iterator[Any]:
        assert self.process.stdin
        self.is_free = False
        if not self._has_started:
            with self._deadline(START_SECONDS, name):
                self._has_started = bool(self._read())
        with self._deadline(policy.decode_timeout, name):
            pickle.dump((policy, name, decoder, args), self.process.stdin)
            self.process.stdin.flush()
        while True:
            with self._deadline(policy.decode_timeout, name):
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
    def _deadline(self, seconds: float, name: str) -> Iterator[None]:
        with self.killed_after(seconds) as timed_out:
            try:
                yield
            except (OSError, ValueError, TypeError) as error:
                slow = f"took longer to decode than the limit of {seconds:g} s"
                raise MediaError(f"{name} {slow if timed_out.is_set() else 'crashed its decoder'}") from error


def _send(answers: BinaryIO, kind: str, value: Any = None) -> None:
    if isinstance(value, np.ndarray):
        answers.write(json.dumps(["array", [value.dtype.str, value.shape]]).encode() + b"\n")
        answers.write(value.reshape(-1).view(np.uint8).data if value.flags.c_contiguous else value.tobytes())
    else:
        answers.write(json.dumps([kind, value]).encode() + b"\n")
    answers.flush()


def _handle_call(answers: BinaryIO, policy: MediaPolicy, name: str, decoder: Any, args: Any) -> None:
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
    """The subprocess's main loop."""
    answers = take_stdout()
    _send(answers, "ready")
    with contextlib.suppress(EOFError):
        while True:
            _handle_call(answers, *pickle.load(sys.stdin.buffer))
            release_freed_memory()  # it may now be idle for long
