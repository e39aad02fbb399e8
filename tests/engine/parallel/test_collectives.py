"""The self-check of collectives, where they are wrong and where they hang."""

import pickle
from types import SimpleNamespace

import pytest

from tests.tiny import tiny_checkpoint
from treadle_engine.options import EngineOptions
from treadle_engine.parallel.model import ShardedModel
from treadle_engine.selfcheck.collectives import ROWS, _numbers, check_collectives
from treadle_engine.sharding.backends import ReferenceRank
from treadle_engine.sharding.rank import RankInfo
from treadle_engine.weights.checkpoint import Checkpoint
from treadle_types.errors import ModelError


class LastOfFour:
    """The group of rank 3 in two stages of two. The collective `stale` goes on giving the data of its first run."""

    rank_info, backend = RankInfo(3, 4, 2, ""), ReferenceRank()

    def __init__(self, stale):
        self._stale, self._run = stale, -1

    def _from(self, rank, collective):
        return _numbers(rank, 0 if collective == self._stale else self._run, 8)

    def receive(self, stream):
        self._run += 1
        stream.copy_(self._from(1, "send")[: len(stream)])

    def all_reduce(self, out, x):
        out.copy_(x + self._from(2, "all_reduce")[: len(x)])

    def all_to_all(self, x, sent, received):
        out = x.clone()
        out[0] = self._from(2, "all_to_all")[1]
        return out

    def send(self, stream):
        pass


@pytest.mark.parametrize("stale", ["all_reduce", "send", "all_to_all"])
def test_a_wrong_collective_is_named(stale):
    check_collectives(right := LastOfFour(None), 8, expert_parallel=True)
    assert right._run == len(ROWS) - 1
    with pytest.raises(ModelError, match=f"rank 3 got a wrong result from {stale}"):
        check_collectives(LastOfFour(stale), 8, expert_parallel=True)


def test_ranks_that_hang_in_a_collective_are_stopped(tmp_path, monkeypatch):
    monkeypatch.delenv("TREADLE_SELF_CHECK")
    monkeypatch.setenv("TREADLE_SELF_CHECK_SECONDS", "0.01")
    tiny_checkpoint(tmp_path, num_hidden_layers=1)
    events = []
    ranks = SimpleNamespace(
        send=lambda message: events.append(pickle.loads(message)[0]),
        receive=lambda seconds: [pickle.dumps(None)] * 2 if events[-1] == "load" else None,
        ended=lambda: None,
        stop=lambda: events.append("stop"),
    )
    with pytest.raises(ModelError, match=r"collectives failed their self-check: .*no answer for 0.01 seconds"):
        ShardedModel(Checkpoint.open(tmp_path), EngineOptions(tensor_parallel=2, device="cpu"), lambda _: ranks)
    assert events == ["load", "check_collectives", "stop"]
