"""A scheduler for a model that computes one sequence in a step, so that no request waits for another to end."""

from treadle_engine.scheduling.cache_manager import CacheManager
from treadle_engine.scheduling.scheduler import S, Scheduler


class TurnScheduler(Scheduler[S]):
    """Gives the most urgent requests a step each, in turn. A request runs its sequences one after another."""

    def __init__(self, cache: CacheManager, step_tokens: int, max_sequences: int) -> None:
        super().__init__(cache, step_tokens, max_sequences)
        self._last_turns: dict[int, int] = {}  # by each running request's arrival; 0 before its first

    def _find_limits(self) -> dict[int, int]:
        return {priority: 1 for priority, _, _ in self._requests}

    def _chunk_ends(self) -> dict[S, int]:
        self._last_turns = {each.arrival: self._last_turns.get(each.arrival, 0) for each in self.running}
        for sequence in sorted(self.running, key=lambda each: (each.priority, self._last_turns[each.arrival])):
            if (end := self._max_end(sequence)) > sequence.computed:
                self._last_turns[sequence.arrival] = max(self._last_turns.values()) + 1
                return {sequence: end}
        return {}
