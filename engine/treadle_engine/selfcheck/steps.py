"""The steps and the draws that a decoder is checked on."""

from collections.abc import Iterator
from random import Random

import numpy as np

from treadle_engine.backends.sampling import SampleInput
from treadle_engine.scheduling.pages import pages_for
from treadle_engine.scheduling.plan import Chunk

SEQUENCES, LONGEST = 4, 1024
PAGES = SEQUENCES * pages_for(LONGEST)


def row_counts(max_rows: int, every_graph: bool) -> list[int]:
    """The sizes of the steps, largest first. On a card, each size that gets a graph may launch other kernels."""
    if not every_graph:
        return sorted({max_rows, min(3, max_rows), 1}, reverse=True)
    from treadle_engine.backends.triton.device import buckets

    return buckets(max_rows)[::-1]


def steps(counts: list[int], vocabulary: int, max_context: int = LONGEST) -> Iterator[list[Chunk]]:
    """Steps of at most these sizes, on shuffled pages. After the first, each mixes single tokens with prompts."""
    random, longest = Random(0), min(LONGEST, max_context)
    pages, lengths = random.sample(range(PAGES), PAGES), [0] * SEQUENCES
    for rows in counts:
        chunks = []
        for slot, length in enumerate(lengths):
            if slot == 0:  # one sequence stays long, so that its keys are split among programs
                count = 1 if length else min(max(1, rows * 3 // 4), longest * 3 // 4)
            else:
                count = min(rows, longest) if slot > 1 else min(rows, max(1, rows // 3), longest)
            if count:
                start = length if length + count <= longest else 0
                tokens = random.choices(range(vocabulary), k=count)
                chunks.append(Chunk(tokens, start, pages[slot::SEQUENCES], slot=slot))
                lengths[slot], rows = start + count, rows - count
        yield chunks


def draws(vocabulary: int) -> list[SampleInput]:
    """Greedy and random draws, with each of the filters, the penalties and a mask."""
    mask = np.random.default_rng(0).integers(-(2**31), 2**31, vocabulary // 32 + 1, dtype=np.int32)
    edits = SampleInput(repetition_penalty=2.0, repeated=range(0, vocabulary, 2), bias_ids=[0], bias=[5.0])
    return [
        SampleInput(),
        SampleInput(mask=mask),
        SampleInput(1.0, uniform=0.6),
        SampleInput(3.0, top_k=20, uniform=0.8),
        SampleInput(0.7, top_p=0.8, uniform=0.4, mask=mask),
        edits._replace(temperature=1.5, min_p=0.1, uniform=0.3),
    ]
