"""Records a decoder's passes once, over fixed buffers and caches, for replay in every step."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from treadle_engine.backends.base import Backend, Norm, Step
from treadle_engine.models.adapters import AdapterStack
from treadle_engine.models.decoder import Decoder
from treadle_engine.models.draft import DraftHead
from treadle_engine.models.inputs import InputBuffers, first_rows
from treadle_engine.models.layers.base import ForwardContext, Workspace
from treadle_engine.scheduling.plan import Chunk, StepPlan
from treadle_engine.weights.loader import TokenTable

Embeddings = Sequence[tuple[Sequence[int], Tensor]]  # rows of a step, and their embeddings [len(rows), width]
MIN_UNREAD_ROWS = 8  # leaving out fewer does not repay reading the last attention's projection twice


class LayerSteps(NamedTuple):
    """The pass through the layers, in parts, so that the final layers can take fewer rows."""

    first: Step
    write_cache: Step | None = None  # of the first of the final layers
    final: Step | None = None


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
        self._adapted: tuple[AdapterStack, LayerSteps] | None = None
        # A draft head reads every row's output. On an accelerator, a pass in parts would cost each step a launch.
        is_whole = draft or self._ops.overlaps or self._ops.device.type != "cpu"
        self._final_layers = [] if is_whole else decoder.final_layers()
        self._places: dict[int, int] | None = None  # where each row that is read lies, if the others were left out

        self._embed = record_embed(self._ops, self._residual, decoder.embeddings, inputs.tokens, spec.embedding_scale)
        self._plain = self._record_layers(None)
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

    def transform(self, rows: int, chunks: Sequence[Chunk], stack: AdapterStack | None) -> None:
        """Runs the rows through the layers, with their LoRA adapters. Unread rows stop once they are cached."""
        first, write_cache, final = self._plain if stack is None else self._with_adapters(stack)
        self._places = None
        first(rows)
        if write_cache and sum(chunk.unread for chunk in chunks) >= MIN_UNREAD_ROWS:
            write_cache(rows)
            rows = self._keep_read_rows(chunks)
        if final and rows:
            final(rows)

    def logits(self, rows: Sequence[int]) -> Tensor:
        self._choose_outputs(rows)
        self._head(len(rows))
        return self._logits[: len(rows)]

    def draft(self, next_tokens: Sequence[int], rows: Sequence[int]) -> Tensor:
        self._next_tokens[: len(next_tokens)], self._output_rows[: len(rows)] = next_tokens, rows
        for step, count in zip(self._draft_steps, (len(next_tokens), len(next_tokens), len(rows)), strict=True):
            if count:
                step(count)
        return self._logits[: len(rows)]

    def hidden(self, rows: Sequence[int]) -> Tensor:
        self._choose_outputs(rows)
        out, final_norm = self._final
        final_norm(len(rows))
        return out[: len(rows)]

    def _with_adapters(self, stack: AdapterStack) -> LayerSteps:
        if self._adapted is None or self._adapted[0] is not stack:
            self._adapted = stack, self._record_layers(stack)
        return self._adapted[1]

    def _keep_read_rows(self, chunks: Sequence[Chunk]) -> int:
        """Moves the rows that will be read to the front of the final layers' inputs, and returns how many they are."""
        starts = accumulate((len(chunk.tokens) for chunk in chunks), initial=0)
        read = [
            start + index
            for start, chunk in zip(starts, chunks, strict=False)
            for index in range(chunk.unread, len(chunk.tokens))
        ]
        self._places, rows = {row: place for place, row in enumerate(read)}, np.array(read, np.intp)
        self.inputs.keep(rows)
        for buffer in (*self._decoder.layer_buffers(self._workspace), self._added):
            if buffer is not None:  # in numpy, since torch would start its own threads
                buffer.numpy()[: len(rows)] = buffer.numpy()[rows]
        return len(rows)

    def _choose_outputs(self, rows: Sequence[int]) -> None:
        self._output_rows[: len(rows)] = rows if self._places is None else [self._places[row] for row in rows]

    @cached_property
    def _final(self) -> tuple[Tensor, Step]:
        decoder, residual, output_rows = self._decoder, self._residual, torch.from_numpy(self._output_rows)
        out = self._ops.buffer(len(output_rows), decoder.spec.width)
        return out, self._ops.record(
            lambda n: decoder.final_norm(decoder.ops, out[:n], residual, output_rows[:n], decoder.norm),
            len(output_rows),
        )

    def _record_head(self, residual: Tensor, norm: Norm) -> Step:
        decoder, workspace, logits = self._decoder, self._workspace, self._logits
        output_rows = torch.from_numpy(self._output_rows)
        return self._ops.record(
            lambda n: decoder.head(workspace, logits[:n], residual, output_rows[:n], norm), len(logits)
        )

    def _record_draft(self, draft: DraftHead) -> tuple[Step, Step, Step]:
        decoder, inputs, workspace, caches = self._decoder, self.inputs, self._workspace, self._caches
        residual = self._ops.buffer(*self._residual.shape)

        def transform(rows: int) -> None:
            ctx = ForwardContext(workspace, inputs.batch(rows), inputs.batch(rows, windowed=True), caches)
            draft(ctx, residual[:rows])

        return (
            record_embed(self._ops, residual, decoder.embeddings, self._next_tokens, decoder.spec.embedding_scale),
            self._ops.record(transform, self._max_rows),
            self._record_head(residual, draft.norm),
        )

    def _record_layers(self, stack: AdapterStack | None) -> LayerSteps:
        decoder, inputs, workspace, caches = self._decoder, self.inputs, self._workspace, self._caches
        added, final = self._added, self._final_layers
        first = decoder.layers[: len(decoder.layers) - len(final)]

        def context(rows: int) -> ForwardContext:
            mask = None
            if stack:
                mask = workspace.get("adapter mask", rows, stack.masks.shape[1])
                decoder.ops.embed(mask, stack.masks, torch.from_numpy(inputs.adapters[:rows]))
            full, windowed = inputs.batch(rows), inputs.batch(rows, windowed=True)
            if decoder.spec.causal_full_layers:
                full = full._replace(reach=None)
            adapters = stack.matrices if stack else {}
            return ForwardContext(workspace, full, windowed, caches, adapters, mask, first_rows(inputs.long, rows))

        def run_first(rows: int) -> None:
            tokens, axes = torch.from_numpy(inputs.tokens[:rows]), first_rows(inputs.axes, rows)
            decoder.transform(context(rows), first, tokens, axes, None if added is None else added[:rows])

        def write_cache(rows: int) -> None:
            final[0].write_cache(context(rows), workspace.get("stream", rows, decoder.spec.width))

        def run_final(rows: int) -> None:
            decoder.run_layers(context(rows), final, None if added is None else added[:rows])

        steps = (run_first, write_cache, run_final) if final else (run_first,)
        return LayerSteps(*(self._ops.record(step, self._max_rows) for step in steps))


def record_embed(ops: Backend, out: Tensor, table: TokenTable, ids: NDArray[np.int32], scale: float = 1.0) -> Step:
    """The step that writes the embeddings of the first `ids` to `out` [rows, width]."""
    if isinstance(table, Tensor):
        tokens = torch.from_numpy(ids)
        return ops.record(lambda n: ops.embed(out[:n], table, tokens[:n], scale), len(out))

    def look_up(rows: int) -> None:
        torch.mul(table(ids[:rows].tolist()), scale, out=out[:rows])

    return look_up


def _runs(row_indices: Sequence[int]) -> Iterator[tuple[slice, slice]]:
    """Yields each run of consecutive indices, as a slice of the list and a slice of rows.

    Indexing a device tensor with a list would wait for the device, and slices do not.
    """
    start = 0
    for end in range(1, len(row_indices) + 1):
        if end == len(row_indices) or row_indices[end] != row_indices[end - 1] + 1:
            yield slice(start, end), slice(row_indices[start], row_indices[end - 1] + 1)
            start = end
