"""Records an encoder-decoder's passes once, and fills their fixed buffers from each step plan."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from treadle_engine.models.encoder_decoder.layers import CacheView, StackLayer
from treadle_engine.models.encoder_decoder.stack import Stack
from treadle_engine.models.inputs import InputBuffers
from treadle_engine.models.layers.base import Workspace
from treadle_engine.scheduling.plan import PAGE_TOKENS, Chunk

LayerCache = tuple[StackLayer, Tensor]


class EncoderPass:
    """Leaves the final states of whole prompts in `stream`. Together they may take `pages` pages.

    `cross` has a decoder's layers with their caches, to which it writes the cross-attention keys and values.
    """

    def __init__(
        self, space: Workspace, stream: Tensor, encoder: Stack, pages: int, dtype: str, cross: Sequence[LayerCache] = ()
    ) -> None:
        ops = space.backend
        self._inputs = inputs = InputBuffers(len(stream), pages, axes=1, windows=False, spans=True, slots=False)
        # Nothing reads the encoder's own keys and values after their layer, so all layers write to the same pages.
        scratch, in_order = ops.kv_cache(pages, encoder.heads, dtype), torch.arange(pages, dtype=torch.int32)

        def encode(rows: int) -> None:
            batch, tokens = inputs.batch(rows), torch.from_numpy(inputs.tokens[:rows])
            encoder(space, stream[:rows], tokens, [scratch] * len(encoder.layers), batch._replace(pages=in_order))
            for layer, cache in cross:
                layer.fill_cross_cache(space, stream[:rows], CacheView(cache, batch))

        self._replay = ops.record(encode, len(stream))

    def __call__(self, prompts: Sequence[Chunk]) -> None:
        self._replay(self._inputs.fill(prompts))


class DecoderPass:
    """Leaves the final states of the decoder's tokens in `stream`."""

    def __init__(
        self, space: Workspace, stream: Tensor, decoder: Stack, caches: Sequence[Tensor], entries: int
    ) -> None:
        self._own, self._cross = self_cache, cross = [
            InputBuffers(len(stream), entries, axes=1, windows=False, spans=spans, slots=False)
            for spans in (False, True)
        ]

        def decode(rows: int) -> None:
            batches = self_cache.batch(rows), cross.batch(rows)
            decoder(space, stream[:rows], torch.from_numpy(self_cache.tokens[:rows]), caches, *batches)

        self._replay = space.backend.record(decode, len(stream))

    def __call__(self, chunks: Sequence[Chunk], prompts: Sequence[tuple[int, Sequence[int]]]) -> None:
        """`chunks` count from the decoder's first token. `prompts` has the length and the pages of each one's."""
        rows, cross = self._own.fill(chunks), self._cross
        assert cross.reach is not None
        counts, lengths = [len(chunk.tokens) for chunk in chunks], np.array([length for length, _ in prompts])
        pages, sizes = [page for _, prompt_pages in prompts for page in prompt_pages], -(-lengths // PAGE_TOKENS)
        cross.pages[: len(pages)] = pages
        cross.tables[:rows] = np.repeat(sizes.cumsum() - sizes, counts)
        cross.reach[:rows] = np.repeat(lengths - 1, counts)
        # Every row sees its whole prompt. Consecutive positions only let a chunk's rows read those pages together.
        ranks = self._own.positions[:rows] - np.repeat([chunk.start for chunk in chunks], counts)
        cross.positions[:rows] = np.minimum(ranks, cross.reach[:rows])
        self._replay(rows)
