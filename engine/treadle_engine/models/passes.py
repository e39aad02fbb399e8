"""Records a decoder's passes once, over fixed buffers and caches, for replay in every step."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from treadle_engine.backends.base import Norm, Step
from treadle_engine.models.adapters import AdapterStack
from treadle_engine.models.decoder import Decoder
from treadle_engine.models.draft import DraftHead
from treadle_engine.models.inputs import InputBuffers, first_rows
from treadle_engine.models.layers.base import ForwardContext, Workspace
from treadle_engine.scheduling.plan import StepPlan

Embeddings = Sequence[tuple[Sequence[int], Tensor]]  # rows of a step, and their embeddings [len(rows), width]


class RecordedPasses:
    """The embedding, layer, head and draft passes of one decoder, and the buffers that they share."""

    def __init__(
        self,
        decoder: Decoder,
        inputs: InputBuffers,
        caches: Mapping[int, Sequence[Tensor]],
        max_sequences: int,
        added_width: int,
        draft: DraftHead | None,
    ) -> None:
        self._layers = [*decoder.layers, *([draft.layer] if draft else [])]
        self.inputs, self._decoder, self._caches, self._ops = inputs, decoder, caches, decoder.ops
        self._max_rows, spec = len(inputs.tokens), decoder.spec
        self._workspace = workspace = Workspace(self._ops, max(self._max_rows, max_sequences))
        self._residual = workspace.get("stream", self._max_rows, spec.width)  # [max_rows, width]
        # A tower's additions to the first layers, [max_rows, added_width].
        self._added = self._ops.buffer(self._max_rows, added_width).zero_() if added_width else None
        self._added_in_use = False
        self._output_rows = np.zeros(workspace.max_rows, np.int32)  # the rows whose logits are wanted
        self._adapted: tuple[AdapterStack, Step] | None = None

        self._embed = self._record_embed(self._residual, inputs.tokens)
        self.transform = self._record_transform(None)
        if decoder.output:
            self._logits = self._ops.buffer(max_sequences, spec.vocabulary, precise=True)
            self._head = self._record_head(self._residual, decoder.head_norm)
        if draft:
            self._next_tokens = np.zeros(self._max_rows, np.int32)
            self._draft_steps = self._record_draft(draft)

    def copy(self, plan: StepPlan) -> None:
        """Makes the plan's copies of pages and recurrent states, in every layer."""
        windows = plan.copies if self.inputs.window_pages is None else plan.window_copies
        copies = {"full": plan.copies, "window": windows, "state": plan.state_copies}
        for layer, caches in zip(self._layers, self._caches.values(), strict=True):
            for source, target in copies[layer.cache_kind]:
                for cache in caches:
                    cache[target] = cache[source]

    def embed(self, rows: int, embeddings: Embeddings) -> None:
        """Fills the residual stream with the tokens' embeddings, and then overwrites the media rows."""
        spec = self._decoder.spec
        if spec.media_token is not None:
            for row_indices, _ in embeddings:
                self.inputs.tokens[list(row_indices)] = spec.media_token
        self._embed(rows)
        if self._added is not None and self._added_in_use:
            self._added.zero_()
            self._added_in_use = False
        for row_indices, values in embeddings:
            values = values.to(self._ops.device, non_blocking=True)
            for source, target in _runs(row_indices):
                self._residual[target] = values[source, : spec.width] * (1 if spec.sandwich else spec.embedding_scale)
                if self._added is not None and values.shape[1] > spec.width:
                    self._added[target] = values[source, spec.width :]
                    self._added_in_use = True

    def adapted(self, stack: AdapterStack) -> Step:
        """The pass through the layers with each row's LoRA adapter, recorded again when the stack changes."""
        if self._adapted is None or self._adapted[0] is not stack:
            self._adapted = stack, self._record_transform(stack)
        return self._adapted[1]

    def logits(self, rows: Sequence[int]) -> Tensor:
        self._output_rows[: len(rows)] = rows
        self._head(len(rows))
        return self._logits[: len(rows)]

    def draft(self, next_tokens: Sequence[int], rows: Sequence[int]) -> Tensor:
        self._next_tokens[: len(next_tokens)], self._output_rows[: len(rows)] = next_tokens, rows
        for step, count in zip(self._draft_steps, (len(next_tokens), len(next_tokens), len(rows)), strict=True):
            if count:
                step(count)
        return self._logits[: len(rows)]

    def hidden(self, rows: Sequence[int]) -> Tensor:
        self._output_rows[: len(rows)] = rows
        out, final_norm = self._final
        final_norm(len(rows))
        return out[: len(rows)]

    @cached_property
    def _final(self) -> tuple[Tensor, Step]:
        decoder, residual, output_rows = self._decoder, self._residual, torch.from_numpy(self._output_rows)
        out = self._ops.buffer(len(output_rows), decoder.spec.width)
        return out, self._ops.record(
            lambda n: decoder.final_norm(out[:n], residual, output_rows[:n], decoder.norm), len(output_rows)
        )

    def _record_embed(self, out: Tensor, ids: NDArray[np.int32]) -> Step:
        ops, table, scale, tokens = (
            self._ops,
            self._decoder.embeddings,
            self._decoder.spec.embedding_scale,
            torch.from_numpy(ids),
        )
        if isinstance(table, Tensor):
            return ops.record(lambda n: ops.embed(out[:n], table, tokens[:n], scale), self._max_rows)

        def look_up(rows: int) -> None:
            torch.mul(table(ids[:rows].tolist()), scale, out=out[:rows])

        return look_up

    def _record_head(self, residual: Tensor, norm: Norm) -> Step:
        decoder, workspace, logits, output_rows = (
            self._decoder,
            self._workspace,
            self._logits,
            torch.from_numpy(self._output_rows),
        )
        return self._ops.record(
            lambda n: decoder.head(workspace, logits[:n], residual, output_rows[:n], norm), len(logits)
        )

    def _record_draft(self, draft: DraftHead) -> tuple[Step, Step, Step]:
        inputs, workspace, caches = self.inputs, self._workspace, self._caches
        residual = self._ops.buffer(*self._residual.shape)

        def transform(rows: int) -> None:
            draft(
                ForwardContext(workspace, inputs.batch(rows), inputs.batch(rows, windowed=True), caches),
                residual[:rows],
            )

        return (
            self._record_embed(residual, self._next_tokens),
            self._ops.record(transform, self._max_rows),
            self._record_head(residual, draft.norm),
        )

    def _record_transform(self, stack: AdapterStack | None) -> Step:
        decoder, inputs, workspace, caches, added = (
            self._decoder,
            self.inputs,
            self._workspace,
            self._caches,
            self._added,
        )

        def transform(rows: int) -> None:
            mask = None
            if stack:
                mask = workspace.get("adapter mask", rows, stack.masks.shape[1])
                decoder.ops.embed(mask, stack.masks, torch.from_numpy(inputs.adapters[:rows]))
            full, windowed = inputs.batch(rows), inputs.batch(rows, windowed=True)
            if decoder.spec.causal_full_layers:
                full = full._replace(reach=None)
            step = ForwardContext(workspace, full, windowed, caches, stack.matrices if stack else {}, mask)
            tokens = torch.from_numpy(inputs.tokens[:rows])
            decoder.transform(step, tokens, first_rows(inputs.axes, rows), None if added is None else added[:rows])

        return self._ops.record(transform, self._max_rows)


def _runs(row_indices: Sequence[int]) -> Iterator[tuple[slice, slice]]:
    """Yields each run of consecutive indices, as a slice of the list and a slice of rows.

    Indexing a device tensor with a list would wait for the device, and slices do not.
    """
    start = 0
    for end in range(1, len(row_indices) + 1):
        if end == len(row_indices) or row_indices[end] != row_indices[end - 1] + 1:
            yield slice(start, end), slice(row_indices[start], row_indices[end - 1] + 1)
            start = end
