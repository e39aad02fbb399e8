"""A model whose decoder is held by other processes. Towers stay in this one."""

import os
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from importlib.util import find_spec
from itertools import count

import torch
from torch import Tensor

from treadle_engine.backends.select import choose_platform
from treadle_engine.models.config import Unsupported
from treadle_engine.models.footprint import Footprint
from treadle_engine.models.layers.stages import stage_layers
from treadle_engine.models.model import Model
from treadle_engine.models.passes import Embeddings
from treadle_engine.models.spec import DecoderSpec, MoeSpec
from treadle_engine.options import EngineOptions
from treadle_engine.parallel.launch import LocalRanks, RankProcesses, WorldConfig
from treadle_engine.parallel.ranks import RankClient
from treadle_engine.parallel.sampling import RowRequest, RowResult
from treadle_engine.parallel.worker import Logits, ShardInfo
from treadle_engine.runtime.device_check import CASE_SECONDS
from treadle_engine.scheduling.plan import StepPlan
from treadle_engine.sharding.split import UNSHARDED, ShardSpec
from treadle_engine.weights.checkpoint import Checkpoint
from treadle_engine.weights.loader import WeightLoader
from treadle_types.errors import ModelError, RequestError
from treadle_types.system.settings import setting

MAX_RANKS = 64


class RemoteAdapterId(int):
    """An adapter's id. As long as it is held, the ranks keep the adapter under the number `reference`."""

    reference: int
    released: deque[int]

    def __del__(self) -> None:
        self.released.append(self.reference)  # it may run on any thread, even inside a call to the ranks

    def __reduce__(self) -> tuple[type[int], tuple[int]]:
        return int, (int(self),)  # a plan's copy in a rank holds nothing


class ShardedModel(Model):
    """A `Model` that forwards its calls to rank processes, for tensor, pipeline and expert parallelism."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        options: EngineOptions,
        launch: Callable[[WorldConfig], RankProcesses] | None = None,
    ) -> None:
        name = "tensor_parallel" if options.tensor_parallel > 1 else "pipeline_parallel"
        _check_options(name, options)
        gguf = checkpoint.gguf and checkpoint.gguf.absolute()  # Ray's ranks have a working folder of their own
        self._checkpoint = replace(checkpoint, folder=checkpoint.folder.absolute(), gguf=gguf)
        self._launch = launch or (_on_ray if options.placement == "ray" else LocalRanks)
        self._numbers: dict[tuple[int, ...], int] = {}  # of adapters, by every rank's own number
        self._fresh_numbers = count(1)
        self._released = deque[int]()  # references to adapters, which the ranks drop at the next step
        try:
            super().__init__(checkpoint, options)
        except BaseException as error:
            if hasattr(self, "ranks"):
                self.ranks.close()
            if isinstance(error, Unsupported):
                raise ModelError(f"{name} does not apply to a model that runs through transformers: {error}") from None
            raise

    def allocate(self, pages: int, window_pages: int | None = None, slots: int = 0) -> None:
        self.ranks.call("allocate", self.embedding_width, pages, window_pages, slots)
        self.ranks.loading = False
        # [max_sequences, vocabulary].
        self._logits = torch.empty(self._options.max_sequences, self.vocab_size, dtype=torch.float32)

    def free_memory(self) -> int:
        """The bytes available for whole pages, as limited by the ranks with least room for their part of each."""
        free, needed = dict[object, int](), dict[object, int]()
        for (where, size), shard_info in zip(self.ranks.call("free_memory"), self.shard_infos, strict=True):
            free[where], needed[where] = size, needed.get(where, 0) + shard_info.page_bytes
        return min(free[where] * self.page_bytes // needed[where] for where in free)

    def adapter(self, name: str) -> int:
        try:  # so that no step waits for a download
            found = Checkpoint.open(name, described_by="adapter_config.json")
            found.file("adapter_model.safetensors")
        except ModelError as error:
            raise RequestError(f"adapter {name!r} cannot be used: {error}") from error
        reference = next(self._fresh_numbers)
        numbers = tuple(self.ranks.call("adapter", name if found.on_hub else str(found.folder.absolute()), reference))
        for number in numbers:
            if isinstance(number, RequestError):
                self._released.append(reference)  # another stage may have loaded its layers
                raise number
        adapter_id = RemoteAdapterId(self._numbers.setdefault(numbers, reference))
        adapter_id.reference, adapter_id.released = reference, self._released
        return adapter_id

    def forward(self, plan: StepPlan, embeddings: Embeddings = ()) -> None:
        """Returns before the ranks are done, so that each stage can be at another chunk of a prompt."""
        wanted = {chunk.adapter for chunk in plan.chunks}
        adapters = {number: numbers for numbers, number in list(self._numbers.items()) if number in wanted}
        rows = [(places, values.float().numpy(force=True)) for places, values in embeddings]
        released = [self._released.popleft() for _ in range(len(self._released))]
        self.ranks.call("forward", plan, rows, adapters, released, max_pending=self._options.pipeline_parallel - 1)

    def sample(self, requests: Sequence[RowRequest]) -> list[RowResult]:
        """Samples on the ranks. Requests with a draw come first. Unlike `head`, it moves no logits to this process."""
        size = self._options.max_sequences
        parts = (requests[start : start + size] for start in range(0, len(requests), size))
        return [result for part in parts for share in self.ranks.call("sample", part) for result in share]

    def head(self, rows: Sequence[int]) -> Tensor:
        return self._gather_logits(self.ranks.call("head", rows), len(rows))

    def draft(self, following: Sequence[int], rows: Sequence[int]) -> Tensor:
        return self._gather_logits(self.ranks.call("draft", following, rows), len(rows))

    def expert_tokens(self) -> list[tuple[int, int, int, int]]:
        counts = self.ranks.last.get("forward")
        return [
            (rank, layer, expert, int(counts[rank][row, column]) if counts else 0)
            for rank, shard_info in enumerate(self.shard_infos)
            for row, (layer, experts) in enumerate(shard_info.experts)
            for column, expert in enumerate(experts)
        ]

    def _load_decoder(self, loader: WeightLoader, spec: DecoderSpec, head: bool, split: ShardSpec = UNSHARDED) -> None:
        options = self._options
        _check_model(spec, options)
        self.backend.overlaps = False  # the ranks cannot read a token that is still on this process's device
        total = options.tensor_parallel * options.pipeline_parallel
        try:
            launched = self._launch(WorldConfig(total, options.tensor_parallel, str(self.backend.device)))
        except OSError as error:
            raise ModelError(f"the processes for {self._checkpoint.name} could not be started: {error}") from error
        self.ranks = RankClient(launched, self._checkpoint.name)
        self.shard_infos: list[ShardInfo] = self.ranks.call("load", self._checkpoint, options, spec, self.backend.name)
        self._check_collectives()
        weights, pages, window_pages, states, windows, contexts, _, unread = zip(*self.shard_infos, strict=True)
        self.weights = Footprint(*(sum(rest, first) for first, *rest in zip(*weights, strict=True)))
        self.page_bytes, self.window_page_bytes, self.state_bytes = sum(pages), sum(window_pages), sum(states)
        self.window, self.short_context = max(windows), max(contexts)
        self.dtype, self.quantization = loader.dtype, loader.quantization
        loader.unread_by_all_ranks = set.intersection(*unread)

    def _check_collectives(self) -> None:
        """It takes a moment, so no verdict is kept: the links between cards depend on more than the cards."""
        if os.environ.get("TREADLE_SELF_CHECK") == "0":
            return
        seconds = setting("TREADLE_SELF_CHECK_SECONDS", CASE_SECONDS)
        try:
            self.ranks.call("check_collectives", self._options.expert_parallel, seconds=seconds)
        except ModelError as error:
            advice = "" if self.backend.device.type != "cuda" else "; NCCL_P2P_DISABLE=1 avoids a faulty link"
            raise ModelError(f"the collectives failed their self-check: {error}{advice}") from None

    def _gather_logits(self, answers: Sequence[Logits], rows: int) -> Tensor:
        """Joins the ranks' ranges of the vocabulary into logits [rows, vocabulary]."""
        logits = self._logits.numpy()
        for parts in answers:
            for ids, columns in parts:
                logits[:rows, ids] = columns
        return self._logits[:rows].to(self.backend.device)


def _on_ray(world_config: WorldConfig) -> RankProcesses:
    from treadle_engine.parallel.on_ray import RayRanks

    return RayRanks(world_config)


def _check_options(name: str, options: EngineOptions) -> None:
    platform = choose_platform(options.backend, options.device)
    total = options.tensor_parallel * options.pipeline_parallel
    if total > MAX_RANKS:
        raise ModelError(f"tensor_parallel times pipeline_parallel must be at most {MAX_RANKS}")
    if options.placement == "ray" and not find_spec("ray"):
        raise ModelError("placement='ray' needs Ray: install treadle[ray]")
    if platform.device != "cpu":
        if not hasattr(platform.runtime, "set_device"):
            raise ModelError(f"{name} does not run on {platform.device}; leave it at 1, or set device='cpu'")
        present = platform.runtime.device_count() - int(platform.device.partition(":")[2] or 0)
        if options.placement == "local" and present < total:
            raise ModelError(
                f"{name} needs a device for each of {total} ranks, and from {platform.device} on there are {present}"
            )
    if options.deterministic and options.expert_parallel:
        raise ModelError("deterministic=True cannot be combined with expert_parallel")


def _check_model(spec: DecoderSpec, options: EngineOptions) -> None:
    """Refuses a model that cannot be divided as asked, before any process starts."""
    split = ShardSpec(ranks=options.tensor_parallel, stages=options.pipeline_parallel)
    stage_layers(spec, split)
    for layer in spec.layers:
        if heads := getattr(layer.mixer, "heads", None):
            split.heads(heads, 0)
    if options.expert_parallel and not any(isinstance(layer.feed_forward, MoeSpec) for layer in spec.layers):
        raise ModelError("expert_parallel needs a mixture of experts, and this model has none")
