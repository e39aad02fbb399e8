"""One rank: its shard of a model, and the calls that it answers."""

import contextlib
import logging
import pickle
import socket
import threading
from collections.abc import Iterator, Mapping, Sequence
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from treadle_engine.backends.select import choose_platform
from treadle_engine.models.footprint import Footprint
from treadle_engine.models.model import Model
from treadle_engine.models.spec import DecoderSpec
from treadle_engine.options import EngineOptions
from treadle_engine.parallel.launch import FAILED
from treadle_engine.parallel.sampling import RowRequest, RowResult, sample_rows
from treadle_engine.runtime.memory import explain, free_memory
from treadle_engine.scheduling.plan import StepPlan
from treadle_engine.selfcheck.collectives import check_collectives
from treadle_engine.sharding.backends import open_rank_backend
from treadle_engine.sharding.group import ParallelGroup
from treadle_engine.sharding.rank import RankInfo
from treadle_engine.sharding.split import ShardSpec
from treadle_engine.weights.checkpoint import Checkpoint
from treadle_engine.weights.loader import WeightLoader
from treadle_types.errors import RequestError, ServerError, TreadleError

Floats = NDArray[np.float32]
Logits = list[tuple[slice, Floats]]  # ranges of token ids, and their logits [rows, len(range)]


class ShardInfo(NamedTuple):
    """The sizes of what one rank has loaded."""

    weights: Footprint
    page_bytes: int
    window_page_bytes: int
    state_bytes: int
    window: int
    short_context: int
    experts: list[tuple[int, range]]  # each sparse layer, and the experts whose tokens this rank counts
    unread: set[str]  # the checkpoint's weights that it did not load


class Shard(Model):
    """The part of a decoder that one rank holds."""

    def __init__(self, checkpoint: Checkpoint, options: EngineOptions, spec: DecoderSpec, split: ShardSpec) -> None:
        assert split.group
        self.backend, self._tower = split.group.backend, None
        self._set_limits(spec, options)
        loader = WeightLoader(checkpoint, self.backend, options.dtype, options.quantization)
        loader.progress.total = (loader.progress.total or 0) // (split.ranks * split.stages)
        loader.progress.disable = loader.progress.disable or split.group.rank_info.rank > 0
        with loader.progress:
            self._load_decoder(loader, spec, True, split)
        self.token_ranges = [ids for ids, _ in self.decoder.output]
        self._split, self._group = split, split.group
        # [max_sequences, vocabulary], the sum of the ranks' logits. Not needed where each holds the whole head.
        self._joined = None
        if split.last_stage and sum(ids.stop - ids.start for ids in self.token_ranges) < self.vocab_size:
            self._joined = self.backend.buffer(options.max_sequences, self.vocab_size, precise=True)
        counted = split.expert_parallel or split.rank == 0  # or else rank 0 has the same counts
        self.shard_info = ShardInfo(
            self.weights,
            self.page_bytes,
            self.window_page_bytes,
            self.state_bytes,
            self.window,
            self.short_context,
            [(index, moe.local_experts) for index, moe in self._sparse_layers() if counted],
            set(loader.finish()),
        )

    def sample(self, requests: Sequence[RowRequest]) -> list[RowResult]:
        """Answers this rank's share of the requests. The ranks of the last stage have equal shares, in order."""
        split, count = self._split, len(requests)
        if not split.last_stage:
            return []
        if self.token_ranges:
            logits = self.head([request.row for request in requests])
        else:
            logits = self.backend.buffer(count, self.vocab_size, precise=True)
        if self._joined is not None:  # the columns of other ranks are zero
            self._group.all_reduce(self._joined[:count], logits)
            logits = self._joined[:count]
        share = slice(split.rank * count // split.ranks, (split.rank + 1) * count // split.ranks)
        return sample_rows(self.backend, logits[share], requests[share])

    def warm_up(self) -> None:
        if warm_up := getattr(self.backend, "warm_up", None):
            warm_up(self.vocab_size)
            for _, moe in self._sparse_layers():
                moe.counts.zero_()


class RankWorker:
    """Answers the calls that `ShardedModel` makes through `RankClient`."""

    def __init__(self, rank_info: RankInfo) -> None:
        self._rank_info = rank_info

    def load(self, checkpoint: Checkpoint, options: EngineOptions, spec: DecoderSpec, backend: str) -> ShardInfo:
        self._platform = platform = choose_platform(backend, self._rank_info.device)
        if platform.runtime:
            platform.runtime.set_device(platform.device)  # collectives use the current one
        self._group = group = ParallelGroup(self._rank_info, open_rank_backend(platform, options))
        if not checkpoint.folder.is_dir():  # this is another machine, with a cache of its own
            revision = checkpoint.folder.name if checkpoint.on_hub else options.revision
            checkpoint = Checkpoint.open(checkpoint.name, revision)
        stage, rank = divmod(self._rank_info.rank, options.tensor_parallel)
        split = ShardSpec(
            rank, options.tensor_parallel, stage, options.pipeline_parallel, options.expert_parallel, group
        )
        self._shard = Shard(checkpoint, options, spec, split)
        self._adapters: dict[int, int] = {}  # an `AdapterId` for each reference that a request holds
        return self._shard.shard_info

    def check_collectives(self, expert_parallel: bool) -> None:
        check_collectives(self._group, self._shard.width, expert_parallel)

    def allocate(self, embedding_width: int, pages: int, window_pages: int | None, slots: int) -> None:
        self._shard.embedding_width = embedding_width
        self._shard.allocate(pages, window_pages, slots)
        self._shard.warm_up()

    def free_memory(self) -> tuple[str | int, int]:
        """A name for the memory that holds this rank's caches, the same in ranks that share it, and its free bytes."""
        is_own = self._platform.runtime and not self._platform.unified_memory
        return self._rank_info.rank if is_own else socket.gethostname(), free_memory(self._platform)

    def adapter(self, name: str, reference: int) -> int | RequestError:
        """Loads an adapter, and keeps it at least until a step releases `reference`."""
        try:
            self._adapters[reference] = self._shard.adapter(name)
        except RequestError as error:
            return error
        return int(self._adapters[reference])

    def forward(
        self,
        plan: StepPlan,
        embeddings: Sequence[tuple[Sequence[int], Floats]],
        adapters: Mapping[int, Sequence[int]],
        released: Sequence[int],
    ) -> NDArray[np.int64] | None:
        """`adapters` has every rank's own number for each in the plan. Gives the experts' counts."""
        for reference in released:
            self._adapters.pop(reference, None)
        for chunk in plan.chunks:
            chunk.adapter = chunk.adapter and adapters[chunk.adapter][self._rank_info.rank]
        self._shard.forward(plan, [(rows, torch.from_numpy(values)) for rows, values in embeddings])
        counts = self._shard.expert_counts() if self._shard.shard_info.experts else None
        return None if counts is None else counts.numpy(force=True)

    def sample(self, requests: Sequence[RowRequest]) -> list[RowResult]:
        return self._shard.sample(requests)

    def head(self, rows: Sequence[int]) -> Logits:
        return self._local_logits(self._shard.head(rows)) if self._shard.token_ranges else []

    def draft(self, following: Sequence[int], rows: Sequence[int]) -> Logits:
        return self._local_logits(self._shard.draft(following, rows)) if self._shard.token_ranges else []

    def _local_logits(self, logits: Tensor) -> Logits:
        return [(ids, np.ascontiguousarray(logits[:, ids].numpy(force=True))) for ids in self._shard.token_ranges]


def serve(connection: Connection, rank_info: RankInfo) -> None:
    """Answers calls until the connection closes. Only the process that started this one is at its other end."""
    worker = RankWorker(rank_info)
    messages = _messages(connection)
    with contextlib.suppress(OSError):
        for message in _read_ahead(messages) if rank_info.world > rank_info.ranks_per_stage else messages:
            method, arguments = pickle.loads(message)
            try:
                answer = pickle.dumps(getattr(worker, method)(*arguments), pickle.HIGHEST_PROTOCOL)
            except Exception as error:
                answer = FAILED + pickle.dumps(_as_treadle_error(error, rank_info.rank, method))
            connection.send_bytes(answer)


def _messages(connection: Connection) -> Iterator[bytes]:
    with contextlib.suppress(EOFError, OSError):
        while True:
            yield connection.recv_bytes()


def _read_ahead(messages: Iterator[bytes]) -> Iterator[bytes]:
    """Reads messages on a thread, since a busy stage is sent more chunks than a socket holds."""
    queue: SimpleQueue[bytes] = SimpleQueue()

    def read() -> None:
        try:
            for message in messages:
                queue.put(message)
        finally:
            queue.put(b"")

    threading.Thread(target=read, daemon=True).start()
    return iter(queue.get, b"")


def _as_treadle_error(error: Exception, rank: int, method: str) -> TreadleError:
    known = explain(error, "loading" if method in ("load", "allocate") else "step")
    if isinstance(known, TreadleError):
        return known
    logging.getLogger("treadle").error("rank %d failed", rank, exc_info=error)
    return ServerError(f"rank {rank} failed: {type(error).__name__}: {' '.join(str(error).split())}")
