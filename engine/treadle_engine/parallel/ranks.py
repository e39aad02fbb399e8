"""Calls to all the ranks of a model. When one fails they are all ended, so that none can wait for it."""

import math
import pickle
import threading
import time
import weakref
from typing import Any

from treadle_engine.parallel.launch import FAILED, RankProcesses
from treadle_types.errors import ModelError, ServerError, TreadleError
from treadle_types.system.forks import OwningProcess

STEP_SECONDS = 600.0  # the longest wait for a step's answer
POLL_SECONDS = 0.2  # a load is interrupted only between Python's instructions
EXIT_STATUS_SECONDS = 0.2  # from a rank's sockets closing to its status being known
QUEUED_BYTES = 4096  # a socket takes so much at once, on any system


def _stop(launched: RankProcesses, process: OwningProcess) -> None:
    if process.is_current:  # a forked child's exit must leave its parent's ranks alone
        launched.stop()


class RankClient:
    """Makes remote calls to a model's ranks, each of which answers every call in order. Safe on any thread."""

    def __init__(self, launched: RankProcesses, model: str) -> None:
        self.launched, self._model = launched, model
        self.loading = True
        self._failure: TreadleError | None = None
        self._closed = False
        self._lock, self._failing = threading.Lock(), threading.Lock()
        self._stop = weakref.finalize(self, _stop, launched, OwningProcess())
        self.last: dict[str, list[Any]] = {}  # the latest answers to each method
        self._methods: list[str] = []  # of the calls that are not yet answered

    @property
    def lost(self) -> bool:
        """Whether a rank has failed. If so, the others have been stopped and their memory is free."""
        if not self._closed and (self._failure or self.launched.ended()):
            self._fail(EOFError())
            return True
        return False

    def call(
        self, method: str, *arguments: object, max_pending: int | None = None, seconds: float | None = None
    ) -> list[Any]:
        """Calls a method of every `RankWorker`, and returns their answers.

        With `max_pending`, it waits until at most that many calls are unanswered, sends this one, and returns [].
        `seconds` limits the wait for the answers, which otherwise has no limit while the model loads.
        """
        message = pickle.dumps((method, arguments), pickle.HIGHEST_PROTOCOL)
        with self._lock:
            if self._failure:
                raise self._fail(self._failure)
            try:
                if max_pending is not None:  # above 0 only for a pipeline, whose ranks read while they work
                    self._drain(max_pending)
                elif len(message) > QUEUED_BYTES:  # a busy rank may not read it, and the send would block
                    self._drain(0)
                self.launched.send(message)
                self._methods.append(method)
                if max_pending is not None:
                    return []
                self._drain(0, seconds)
                return self.last.pop(method)
            except BaseException as error:
                failure = self._fail(error)
                if isinstance(error, Exception):
                    raise failure from None
                raise

    def close(self) -> None:
        self._closed = True
        self._stop()

    def _drain(self, left: int, seconds: float | None = None) -> None:
        while len(self._methods) > left:
            self.last[self._methods.pop(0)] = self._answers(seconds or (math.inf if self.loading else STEP_SECONDS))

    def _answers(self, seconds: float) -> list[Any]:
        deadline = time.monotonic() + seconds
        while (answers := self.launched.receive(POLL_SECONDS)) is None:
            if self._closed or self.launched.ended() or time.monotonic() > deadline:
                raise TimeoutError(f"the ranks gave no answer for {seconds:g} seconds")
        if answers[0].startswith(FAILED):
            raise pickle.loads(answers[0].removeprefix(FAILED))
        return [pickle.loads(answer) for answer in answers]

    def _fail(self, error: BaseException) -> TreadleError:
        """Stops the ranks, and returns a fresh copy of the first failure."""
        with self._failing:
            self._failure = self._failure or self._explain(error)
            self._stop()
        return type(self._failure)(*self._failure.args)

    def _explain(self, error: BaseException) -> TreadleError:
        """The error for the caller. A rank that exited is named as the cause, even if another failed first."""
        if self._closed:
            return ServerError("the model is closed or asleep")
        time.sleep(EXIT_STATUS_SECONDS)
        ended = self.launched.ended()
        if self.loading and isinstance(error, ModelError) and not ended:
            return error
        if isinstance(error, BlockingIOError):
            error = TimeoutError("a rank stopped in the middle of a message")
        cause = ended or str(error) or "a rank closed its connection"
        if self.loading:
            return ModelError(f"{self._model} could not be loaded: {cause}")
        return ServerError(f"{self._model} lost its processes ({cause}); the next request loads it again")
