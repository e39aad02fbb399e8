"""A scheduler for a model that computes one sequence in a step, so that no request waits for another to end."""

from dataclasses import dataclass

from treadle_engine.scheduling.cache_manager import CacheManager
from treadle_engine.scheduling.scheduler import S, Scheduler

MAX_STEPS_AHEAD = 3  # in a row, for requests that pass the one that has waited longest


@dataclass(slots=True)
class _Usage:
    """What one request has had of the model."""

    steps: int = 0  # each counted once for each of its choices or beams, so that a wide request soon gives way
    last_step: int = 0


class TurnScheduler(Scheduler[S]):
    """Gives each step to one of the most urgent requests. A request runs its sequences one after another.

    The request that has had least goes first, since equal turns would double a short request's time beside a long one.
    """

    def __init__(self, cache: CacheManager, step_tokens: int, max_sequences: int) -> None:
        super().__init__(cache, step_tokens, max_sequences)
        self._usage: dict[int, _Usage] = {}  # by each running request's arrival
        self._step = self._steps_ahead = 0

    def _find_limits(self) -> dict[int, int]:
        return {priority: 1 for priority, _, _ in self._requests}

    def _chunk_ends(self) -> dict[S, int]:
        usage = self._usage = {
            sequence.arrival: self._usage.get(sequence.arrival) or _Usage(last_step=self._step)
            for sequence in self.running
        }
        ends = {sequence: end for sequence in self.running if (end := self._max_end(sequence)) > sequence.computed}
        if not ends:
            return {}
        urgent = min(sequence.priority for sequence in ends)
        ready = [sequence for sequence in ends if sequence.priority == urgent]
        longest_waiting = min(ready, key=lambda sequence: usage[sequence.arrival].last_step)
        chosen = min(ready, key=lambda sequence: usage[sequence.arrival].steps)
        if self._steps_ahead == MAX_STEPS_AHEAD:
            chosen = longest_waiting
        self._steps_ahead = 0 if chosen is longest_waiting else self._steps_ahead + 1
        self._step += 1
        usage[chosen.arrival].last_step = self._step
        for sequence in self.running:
            if sequence is chosen or sequence.paused:  # a paused one's grammar takes a core from this step
                usage[sequence.arrival].steps += sequence.width
        return {chosen: ends[chosen]}
