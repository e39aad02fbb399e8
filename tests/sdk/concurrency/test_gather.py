"""Flows that run side by side."""

from concurrent.futures import Future

import pytest

from treadle import RequestTimeoutError
from treadle.concurrency.deadlines import with_timeout
from treadle.concurrency.flow import finish, until
from treadle.concurrency.gather import gather


def test_results_keep_their_order_and_a_flow_starts_only_when_one_has_ended():
    futures, started = [Future() for _ in range(3)], []

    def flow(index):
        started.append(index)
        return (yield from until(futures[index]))

    gathering = gather(map(flow, range(3)), 2, "part")
    assert next(gathering).status == next(gathering).status == "part 1" and started == [0, 1]
    futures[1].set_result("b")
    assert next(gathering).status == "part 2" and started == [0, 1, 2]
    futures[2].set_result("c")
    futures[0].set_result("a")
    assert finish(gathering) == ["a", "b", "c"]


def test_a_flow_is_resumed_at_its_deadline_and_its_error_closes_the_others():
    closed = []

    def endless():
        try:
            yield from until(Future())
        finally:
            closed.append(True)

    with pytest.raises(RequestTimeoutError):
        finish(gather([endless(), with_timeout(until(Future()), 0.01), endless()], 3, "part"))
    assert len(closed) == 2
