"""The Triton sampler keeps the ids under a repetition penalty on the device, and sends only those that are new."""

import random
from array import array

import pytest
import torch

from tests.engine.backends.accelerated import triton_backend
from treadle_engine.backends.reference import apply_penalties_and_mask
from treadle_engine.backends.sampling import SampleInput

VOCABULARY = 128


def test_rows_that_grow_move_leave_and_join_get_their_own_penalties(monkeypatch):
    def new_row(count):
        order = chance.sample(range(VOCABULARY), VOCABULARY)
        return array("i", order[:count]), order[count:]

    chance, backend = random.Random(0), triton_backend()
    backend = getattr(backend, "_backend", backend)  # on a GPU, the tests wrap it
    sampler, rows, sent = backend._sampler, [new_row(count) for count in (60, 50, 40, 0)], []
    upload_ids = sampler._upload_ids

    def counted(parts, vocabulary):
        sent.append(sum(map(len, parts)))
        return upload_ids(parts, vocabulary)

    monkeypatch.setattr(sampler, "_upload_ids", counted)
    monkeypatch.setattr("treadle_engine.backends.triton.sampler.MAX_ADDED", 10)
    for step in range(16):
        draws = [SampleInput(repetition_penalty=2 + at, repeated=ids) for at, (ids, _) in enumerate(rows)]
        logits = torch.randn(len(rows), VOCABULARY)
        expected = [apply_penalties_and_mask(row.clone(), draw) for row, draw in zip(logits, draws, strict=True)]
        repeated, penalties = [draw.repeated for draw in draws], [draw.repetition_penalty for draw in draws]
        sampler._penalize(logits := logits.to(backend.device), repeated, penalties)
        torch.testing.assert_close(logits.cpu(), torch.stack(expected).float())
        chance.shuffle(rows)
        for ids, later in rows if step else ():
            ids.append(later.pop())
        if step % 5 == 4:
            rows[0] = new_row(30)
    assert sum(sent) < 16 * 150 / 2 and max(sent[1:]) > 100
    with pytest.raises(ValueError, match="out of range"):
        sampler._penalize(logits[:, :50], repeated, penalties)
