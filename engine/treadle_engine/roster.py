"""The life of a request, from its arrival to its last output."""

import logging
from functools import partial

from treadle_engine import compute
from treadle_engine.choice import Choice, Preamble
from treadle_engine.job import Job
from treadle_engine.request import EngineOutput
from treadle_engine.scheduler import Scheduler
from treadle_types.errors import ServerError, TreadleError

_log = logging.getLogger("treadle.engine")


class Roster:
    """The requests in flight on one model. All but `submit` and `cancel` runs on the compute thread."""

    def __init__(self, scheduler: Scheduler[Preamble | Choice]) -> None:
        self.scheduler = scheduler
        self.jobs: set[Job] = set()
        self.generated_tokens = 0  # of the choices that have ended
        self.forced_tokens = 0

    def submit(self, job: Job) -> None:
        compute.thread.start()
        self.jobs.add(job)
        compute.thread.post(partial(self._start, job))

    def cancel(self, job: Job) -> None:
        compute.thread.post(partial(self._end, job, None))

    def close(self) -> None:
        for job in list(self.jobs):
            self._end(job, ServerError("the model was closed before the request finished"))

    def _start(self, job: Job) -> None:
        if job not in self.jobs:
            return
        if job.grammar is not None and not job.grammar.done():
            job.grammar.add_done_callback(lambda _: compute.thread.post(partial(self.start_choices, job)))
        elif job.prompt_logprobs is None or len(job.prompt) == 1:
            self.start_choices(job)
            return
        if len(job.prompt) > 1:
            self._add(Preamble(job))

    def start_choices(self, job: Job) -> None:
        """Once the grammar is compiled and the prompt is scored, whichever comes last."""
        grammar, scores = job.grammar, job.prompt_logprobs
        if job.started or job not in self.jobs or (grammar is not None and not grammar.done()):
            return
        try:
            constraint = None if grammar is None else grammar.result()
            if scores is not None and len(scores) < len(job.prompt) - 1:
                return
            job.started = True
            for preamble in job.sequences.copy():
                self.retire(preamble)
            forks = [None if constraint is None else constraint.fork() for _ in range(1, job.sampling.n)]
            choices = [Choice(job, index, own) for index, own in enumerate([constraint, *forks])]
        except BaseException as error:  # a panic in a matcher's Rust is no Exception
            self.fail(job, error)
            return
        for choice in choices:
            self._add(choice)
        for choice in choices:
            if job in self.jobs:
                self.deliver(choice)

    def _add(self, sequence: Preamble | Choice) -> None:
        sequence.job.sequences.append(sequence)
        self.scheduler.add(sequence)
        compute.thread.wake(sequence.job.worker)

    def retire(self, sequence: Preamble | Choice) -> None:
        job = sequence.job
        if job.cached_tokens is None and (cached := job.sequences[0].cached) is not None:
            job.cached_tokens = min(cached, len(job.prompt))
        job.sequences.remove(sequence)
        self.scheduler.remove(sequence)
        if isinstance(sequence, Choice):
            self.generated_tokens += sequence.generated
            self.forced_tokens += sequence.forced

    def deliver(self, choice: Choice) -> None:
        if output := choice.take_output():
            if output.finish_reason:
                self.retire(choice)
                output.prompt_logprobs = choice.job.prompt_logprobs
                self._conclude(choice.job, output)
            self._send(choice.job, output)

    def _conclude(self, job: Job, last: EngineOutput) -> None:
        """Comes before a last output is sent, so that whoever gets it finds everything freed."""
        last.cached_tokens = job.cached_tokens or 0
        job.unfinished.remove(last.index)
        if not job.unfinished:
            self.jobs.remove(job)
            job.release()

    def _send(self, job: Job, output: EngineOutput) -> None:
        try:
            job.on_output(output)
        except BaseException:
            _log.debug("an output callback failed", exc_info=True)
            self.cancel(job)  # nobody is listening

    def fail(self, job: Job, error: BaseException) -> None:
        _log.debug("a request failed", exc_info=error)
        if not isinstance(error, TreadleError):
            error = ServerError(f"the engine failed: {type(error).__name__}: {' '.join(str(error).split())}")
        self._end(job, error.with_traceback(None))

    def _end(self, job: Job, error: TreadleError | None) -> None:
        """End a request's unfinished choices with an error, or as cancelled."""
        for sequence in job.sequences.copy():
            self.retire(sequence)
        for index in sorted(job.unfinished):
            last = EngineOutput(index, finish_reason=None if error else "cancelled", error=error)
            self._conclude(job, last)
            self._send(job, last)
