"""A decoder's passes, recorded over one set of buffers and caches."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from treadle_engine.backends.base import Norm, Step
from treadle_engine.models.adapters import Stack
from treadle_engine.models.decoder import Decoder
from treadle_engine.models.draft import DraftHead
from treadle_engine.models.inputs import InputBuffers, first
from treadle_engine.models.layers.base import Pass, Workspace
from treadle_engine.scheduling.plan import StepPlan

Embeddings = Sequence[tuple[Sequence[int], Tensor]]  # rows of a step, and what replaces their tokens' embeddings


class Passes:
    def __init__(
        self,
        decoder: Decoder,
        inputs: InputBuffers,
        caches: Mapping[int, Sequence[Tensor]],
        most_sequences: int,
        added_width: int,
        draft: DraftHead | None,
    ) -> None:
        self._layers = [*decoder.layers, *([draft.layer] if draft else [])]
        self.inputs, self._decoder, self._caches, self._ops = inputs, decoder, caches, decoder.ops
        self._most_rows, spec = len(inputs.tokens), decoder.spec
        self._space = space = Workspace(self._ops, max(self._most_rows, most_sequences))
        self._stream = space.get("stream", self._most_rows, spec.width)
        self._added = self._ops.buffer(self._most_rows, added_width).zero_() if added_width else None
        self._added_in_use = False
        self._picked = np.zeros(space.most_rows, np.int32)
        self._adapted: tuple[Stack, Step] | None = None

        self._embed = self._record_embed(self._stream, inputs.tokens)
        self.transform = self._record_transform(None)
        if decoder.output:
            self._logits = self._ops.buffer(most_sequences, spec.vocabulary, precise=True)
            self._head = self._record_head(self._stream, decoder.head_norm)
        if draft:
            self._following = np.zeros(self._most_rows, np.int32)
            self._draft_steps = self._record_draft(draft)

    def copy(self, plan: StepPlan) -> None:
        windows = plan.copies if self.inputs.window_pages is None else plan.window_copies
        copies = {"full": plan.copies, "window": windows, "state": plan.state_copies}
        for layer, caches in zip(self._layers, self._caches.values(), strict=True):
            for source, target in copies[layer.keeps]:
                for cache in caches:
                    cache[target] = cache[source]

    def embed(self, rows: int, embeddings: Embeddings) -> None:
        self._embed(rows)
        if self._added is not None and self._added_in_use:
            self._added.zero_()
            self._added_in_use = False
        spec = self._decoder.spec
        for places, values in embeddings:
            values = values.to(self._ops.device, non_blocking=True)
            for source, target in _runs(places):
                self._stream[target] = values[source, : spec.width] * (1 if spec.sandwich else spec.embedding_scale)
                if self._added is not None and values.shape[1] > spec.width:
                    self._added[target] = values[source, spec.width :]
                    self._added_in_use = True

    def adapted(self, stack: Stack) -> Step:
        """`transform`, with each row's adapter added."""
        if self._adapted is None or self._adapted[0] is not stack:
            self._adapted = stack, self._record_transform(stack)
        return self._adapted[1]

    def logits(self, rows: Sequence[int]) -> Tensor:
        self._picked[: len(rows)] = rows
        self._head(len(rows))
        return self._logits[: len(rows)]

    def draft(self, following: Sequence[int], rows: Sequence[int]) -> Tensor:
        self._following[: len(following)], self._picked[: len(rows)] = following, rows
        for step, count in zip(self._draft_steps, (len(following), len(following), len(rows)), strict=True):
            if count:
                step(count)
        return self._logits[: len(rows)]

    def hidden(self, rows: Sequence[int]) -> Tensor:
        self._picked[: len(rows)] = rows
        out, final = self._final
        final(len(rows))
        return out[: len(rows)]

    @cached_property
    def _final(self) -> tuple[Tensor, Step]:
        decoder, stream, picked = self._decoder, self._stream, torch.from_numpy(self._picked)
        out = self._ops.buffer(len(picked), decoder.spec.width)
        return out, self._ops.record(lambda n: decoder.final(out[:n], stream, picked[:n], decoder.norm), len(picked))

    def _record_embed(self, out: Tensor, ids: NDArray[np.int32]) -> Step:
        ops, table, scale, tokens = (
            self._ops,
            self._decoder.embeddings,
            self._decoder.spec.embedding_scale,
            torch.from_numpy(ids),
        )
        if isinstance(table, Tensor):
            return ops.record(lambda n: ops.embed(out[:n], table, tokens[:n], scale), self._most_rows)

        def look_up(rows: int) -> None:
            torch.mul(table(ids[:rows].tolist()), scale, out=out[:rows])

        return look_up

    def _record_head(self, stream: Tensor, norm: Norm) -> Step:
        decoder, space, logits, picked = self._decoder, self._space, self._logits, torch.from_numpy(self._picked)
        return self._ops.record(lambda n: decoder.head(space, logits[:n], stream, picked[:n], norm), len(logits))

    def _record_draft(self, draft: DraftHead) -> tuple[Step, Step, Step]:
        inputs, space, caches = self.inputs, self._space, self._caches
        stream = self._ops.buffer(*self._stream.shape)

        def transform(rows: int) -> None:
            draft(Pass(space, inputs.batch(rows), inputs.batch(rows, windowed=True), caches), stream[:rows])

        return (
            self._record_embed(stream, self._following),
            self._ops.record(transform, self._most_rows),
            self._record_head(stream, draft.norm),
        )

    def _record_transform(self, stack: Stack | None) -> Step:
        decoder, inputs, space, caches, added = self._decoder, self.inputs, self._space, self._caches, self._added

        def transform(rows: int) -> None:
            mask = None
            if stack:
                mask = space.get("adapter mask", rows, stack.masks.shape[1])
                decoder.ops.embed(mask, stack.masks, torch.from_numpy(inputs.adapters[:rows]))
            batches = inputs.batch(rows), inputs.batch(rows, windowed=True)
            step = Pass(space, *batches, caches, stack.matrices if stack else {}, mask)
            tokens = torch.from_numpy(inputs.tokens[:rows])
            decoder.transform(step, tokens, first(inputs.axes, rows), None if added is None else added[:rows])

        return self._ops.record(transform, self._most_rows)


def _runs(places: Sequence[int]) -> Iterator[tuple[slice, slice]]:
    """Each run of consecutive places, as its part of the list and as rows. A device would wait over a list's copy."""
    start = 0
    for end in range(1, len(places) + 1):
        if end == len(places) or places[end] != places[end - 1] + 1:
            yield slice(start, end), slice(places[start], places[end - 1] + 1)
            start = end
