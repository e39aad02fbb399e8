"""A loaded Whisper. Each window in flight has a slot: its pages of cross-attention cache, and those of its text."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from treadle_engine.backends.base import Batch
from treadle_engine.models.config import Config
from treadle_engine.models.encoder_decoder.layers import CacheView
from treadle_engine.models.layers.base import Workspace
from treadle_engine.models.model import open_backend
from treadle_engine.models.towers.whisper_encoder import AudioEncoder
from treadle_engine.options import EngineOptions
from treadle_engine.runtime.memory import warm_up
from treadle_engine.scheduling.pages import pages_for
from treadle_engine.scheduling.plan import PAGE_TOKENS
from treadle_engine.speech.decoder import TextDecoder
from treadle_engine.speech.window_decode import MAX_BEAMS
from treadle_engine.weights.checkpoint import Checkpoint
from treadle_engine.weights.loader import WeightLoader
from treadle_types.errors import ModelError
from treadle_types.load_options import parse_size

MAX_SLOTS = 16
AUTO_CACHE_BYTES = 2 << 30
MAX_ALIGNMENT_HEADS = 24


class SlotStep(NamedTuple):
    """One slot's input to a decoder step. Every beam has the same number of new tokens."""

    slot: int
    start: int  # the position of the first token
    beams: Sequence[tuple[int, Sequence[int]]]  # each beam's parent in the last step, and its new tokens


class Whisper:
    """The encoder, the decoder and their caches: `encode` fills a slot, and `step` decodes from several at once."""

    def __init__(self, checkpoint: Checkpoint, options: EngineOptions) -> None:
        config = Config(checkpoint.config)
        self.backend = open_backend(options)
        loader = WeightLoader(checkpoint, self.backend, options.dtype, options.quantization)
        with loader.progress:
            self.decoder = TextDecoder(loader, "model.decoder", config)
            self.encoder = AudioEncoder(loader, "model.encoder", config)
        loader.check_all_read()
        self.weight_bytes = sum(form.rows * form.row_bytes for form in loader.forms)
        self._aligned = _alignment_heads(checkpoint, len(self.decoder.layers), self.decoder.heads.keys)

        # Reading the cross-attention cache is most of a batched step, so quantized weights get a 16-bit one.
        dtype = "float16" if options.quantization and loader.dtype == "float32" else loader.dtype
        self._allocate(options, dtype if options.kv_dtype == "auto" else options.kv_dtype)
        warm_up(self.backend)

    def _allocate(self, options: EngineOptions, dtype: str) -> None:
        ops, decoder, heads, frames = self.backend, self.decoder, self.decoder.heads, self.encoder.positions
        self._text_pages, self._audio_pages = MAX_BEAMS * pages_for(decoder.positions), pages_for(frames)
        page_bytes = len(decoder.layers) * ops.kv_cache(1, heads, dtype).nbytes
        self.slot_bytes = (self._text_pages + self._audio_pages) * page_bytes
        auto = options.kv_cache_size == "auto"
        budget = max(AUTO_CACHE_BYTES, self.slot_bytes) if auto else parse_size("kv_cache_size", options.kv_cache_size)
        self.slots = slots = min(budget // self.slot_bytes, MAX_SLOTS, options.max_sequences)
        if slots < 1:
            raise ModelError(f"kv_cache_size must hold one window of this model, which is {self.slot_bytes:,} bytes")
        self.max_rows = rows = decoder.positions + slots * MAX_BEAMS

        self._caches = [ops.kv_cache(slots * self._text_pages, heads, dtype) for _ in decoder.layers]
        self._cross = [ops.kv_cache(slots * self._audio_pages, heads, dtype) for _ in decoder.layers]
        self._tables: list[list[list[int]]] = [[[]] for _ in range(slots)]  # by slot and beam
        self._host, self._page_list = np.zeros((6, rows), np.int32), np.zeros(slots * self._text_pages, np.int32)
        tokens, positions, text_tables, ranks, audio_tables, picked = torch.from_numpy(self._host)
        self._in_order = torch.arange(slots * self._audio_pages, dtype=torch.int32)
        self_attention = self._caches, Batch(positions, text_tables, torch.from_numpy(self._page_list))
        # To cross-attention a slot's rows are one sequence that sees the whole window, so they read its pages once.
        last_frames = torch.full((rows,), frames - 1, dtype=torch.int32)
        cross = self._cross, Batch(ranks, audio_tables, self._in_order, last_frames)

        space, self._encoder_space = Workspace(ops, rows), self.encoder.workspace()
        queries = ops.buffer(len(decoder.layers) * rows, heads.qkv_width).view(len(decoder.layers), rows, -1)
        self._logits = logits = ops.buffer(slots * MAX_BEAMS, decoder.vocabulary, precise=True)
        self._transform = ops.record(
            lambda n: decoder.transform(space, tokens[:n], self_attention, cross, queries), rows
        )
        self._head = ops.record(lambda n: decoder.head(space, logits[:n], picked[:n]), slots * MAX_BEAMS)

        # For timestamps, the alignment heads' keys [slots, heads, frames, head size], and their queries
        # [slots * beams * positions, heads * head size].
        count, self._cross_queries = len(self._aligned), queries.view(-1, heads.size)
        self._keys = ops.buffer(slots * count * frames, heads.size).view(slots, count, frames, -1)
        self._queries = ops.buffer(slots * MAX_BEAMS * decoder.positions, count * heads.size)
        self._alignment_offsets = np.array([layer * rows * 3 * heads.keys + head for layer, head in self._aligned])

    def encode(self, slot: int, mel: NDArray[Any]) -> Iterator[None]:
        """Encode a [2 * frames, bands] window into a slot's cross-attention cache, yielding between slices of work."""
        ops, space, heads = self.backend, self._encoder_space, self.decoder.heads
        stream = yield from self.encoder.encode(space, mel)
        ops.norm(stream, stream, self.encoder.norm)
        frames = torch.arange(len(stream), dtype=torch.int32)
        batch = Batch(frames, torch.full_like(frames, slot * self._audio_pages), self._in_order)
        for number, (layer, cache) in enumerate(zip(self.decoder.layers, self._cross, strict=True)):
            qkv = layer.fill_cross_cache(space, stream, CacheView(cache, batch))
            for keys, (aligned, head) in zip(self._keys[slot], self._aligned, strict=True):
                if aligned == number:
                    ops.embed(keys, qkv.view(-1, heads.size), frames * 3 * heads.keys + heads.keys + head)
            yield

    def step(self, batch: Sequence[SlotStep]) -> NDArray[np.float32]:
        """Run the decoder. Returns [beams in the batch, vocab] logits, valid until the next step."""
        tokens, positions, text_tables, ranks, audio_tables, picked = self._host
        row = entry = 0
        query_places: list[int] = []
        for step in batch:
            first = row
            for number, (table, (_, ids)) in enumerate(zip(self._branch(step), step.beams, strict=True)):
                rows, end = slice(row, row := row + len(ids)), step.start + len(ids)
                tokens[rows], positions[rows], text_tables[rows] = ids, range(step.start, end), entry
                self._page_list[entry : (entry := entry + len(table))] = table
                picked[len(query_places)] = row - 1
                query_places.append(self._query_row(step.slot, number, end - 1))
            ranks[first:row], audio_tables[first:row] = range(row - first), step.slot * self._audio_pages
        np.minimum(ranks, self.encoder.positions - 1, out=ranks)
        self._transform(row)
        self._head(len(query_places))
        query_rows = picked[: len(query_places), None] * 3 * self.decoder.heads.keys + self._alignment_offsets
        self._queries[query_places] = self._cross_queries[torch.from_numpy(query_rows)].flatten(1)
        return self._logits[: len(query_places)].cpu().numpy()

    def _branch(self, step: SlotStep) -> list[list[int]]:
        """Return each beam's page table. Beams share full pages, and copy a partial one before writing to it."""
        before = self._tables[step.slot] if step.start else [[]]
        used = {page for parent, _ in step.beams for page in before[parent]}
        first = step.slot * self._text_pages
        free = (page for page in range(first, first + self._text_pages) if page not in used)
        tables, continued = [], set()
        for parent, ids in step.beams:
            table = list(before[parent])
            if parent in continued and step.start % PAGE_TOKENS:
                shared, table[-1] = table[-1], next(free)
                for cache in self._caches:
                    cache[table[-1]] = cache[shared]
            continued.add(parent)
            tables.append(table + [next(free) for _ in range(pages_for(step.start + len(ids)) - len(table))])
        self._tables[step.slot] = tables
        return tables

    def _query_row(self, slot: int, beam: int, position: int) -> int:
        return (slot * MAX_BEAMS + beam) * self.decoder.positions + position

    def attention(self, slot: int, start: int, parents: Sequence[int], frames: int) -> NDArray[np.float32]:
        """Return [steps, frames]: the alignment heads' attention from `start` on, standardized for each frame."""
        query_places = [self._query_row(slot, beam, position) for position, beam in enumerate(parents, start)]
        queries = self._queries[query_places].float().view(len(query_places), len(self._aligned), -1).transpose(0, 1)
        scores = queries @ self._keys[slot, :, :frames].float().transpose(1, 2)
        weights = scores.mul_(self.decoder.heads.size**-0.5).softmax(-1)
        weights -= weights.mean(1, keepdim=True)
        weights *= (weights.square().mean(1, keepdim=True) + 1e-30).rsqrt()
        scores_by_frame: NDArray[np.float32] = weights.mean(0).cpu().numpy()
        return scores_by_frame


def _alignment_heads(checkpoint: Checkpoint, layers: int, heads: int) -> list[tuple[int, int]]:
    """Return the (layer, head) pairs that the checkpoint names or, if it has none of them, some in later layers."""
    named = checkpoint.json("generation_config.json").get("alignment_heads")
    all_heads = [(layer, head) for layer in range(layers) for head in range(heads)]
    chosen = [pair for pair in all_heads if isinstance(named, list) and list(pair) in named]
    chosen = chosen or all_heads[layers // 2 * heads :]
    return chosen[:: -(-len(chosen) // MAX_ALIGNMENT_HEADS)]
