"""Runs a checkpoint's own layers on a `ComparingBackend`, which makes a case of each op that they call."""

from collections import deque
from dataclasses import replace
from itertools import cycle
from typing import TYPE_CHECKING, cast

import numpy as np
from torch import Tensor

from treadle_engine.backends.base import Backend, Matrix
from treadle_engine.backends.select import substitute_backend
from treadle_engine.models.adapters import AdapterStack
from treadle_engine.models.config import Config
from treadle_engine.models.encoder_decoder.families import EncoderDecoderSpec, encoder_decoder_spec
from treadle_engine.models.encoder_decoder.model import EncoderDecoderModel
from treadle_engine.models.model import Model
from treadle_engine.models.spec import DecoderSpec
from treadle_engine.options import DefaultCount, EngineOptions
from treadle_engine.pooling.model import PoolingModel
from treadle_engine.pooling.recipe import is_pooling, read_recipe
from treadle_engine.pooling.trunk import PoolingInput
from treadle_engine.quantization.formats import MatrixFormat
from treadle_engine.scheduling.plan import PAGE_TOKENS, Chunk, StepPlan
from treadle_engine.selfcheck import steps
from treadle_engine.selfcheck.comparing import ComparingBackend
from treadle_engine.selfcheck.weights import random_weight
from treadle_engine.sharding.split import UNSHARDED, ShardSpec
from treadle_engine.speech.whisper import SlotStep, Whisper
from treadle_engine.weights.checkpoint import Checkpoint
from treadle_engine.weights.loader import WeightLoader

if TYPE_CHECKING:
    from treadle_engine.sharding.group import ParallelGroup

ADAPTER_RANKS = (48, 6)  # of a stack of adapters; Triton compiles other kernels for multiples of 16


class NoCollectives:
    """The group of a rank that is checked alone."""

    def all_reduce(self, out: Tensor, x: Tensor, accumulate: bool = False) -> None: ...

    def receive(self, stream: Tensor) -> None: ...

    def send(self, stream: Tensor) -> None: ...


class FirstRank(Model):
    """Every layer, at the shapes of tensor parallelism's first rank. Expert parallelism's experts are whole."""

    def _load_decoder(self, loader: WeightLoader, spec: DecoderSpec, head: bool, split: ShardSpec = UNSHARDED) -> None:
        if self._options.tensor_parallel > 1 and not self._options.expert_parallel:
            split = ShardSpec(ranks=self._options.tensor_parallel, group=cast("ParallelGroup", NoCollectives()))
        super()._load_decoder(loader, spec, head, split)

    def forward_adapted(self, rows: int, rank: int) -> None:
        """Repeats the last pass with a random LoRA adapter on every projection, for every other row."""

        def matrix(outputs: int, inputs: int) -> Matrix:
            form = MatrixFormat(self.dtype, outputs, inputs)
            return self.backend.matrix(form, lambda: random_weight(form, self.backend.device))

        matrices = {
            projection: (matrix(rank, projection.inputs), matrix(projection.rows, rank))
            for projection in self.decoder.parts.projections
        }
        masks = self.backend.buffer(2, rank, precise=True)
        self._allocated.inputs.adapters[:rows] = np.arange(rows) % 2
        self._allocated.transform(rows, (), AdapterStack({0: 0, 1: 1}, masks, matrices))


def run_model(ops: ComparingBackend, checkpoint: Checkpoint, options: EngineOptions) -> None:
    step_tokens = ops.platform.step_tokens if isinstance(options.step_tokens, DefaultCount) else options.step_tokens
    sequences = ops.platform.max_sequences if isinstance(options.max_sequences, DefaultCount) else options.max_sequences
    rows = min(step_tokens, ops.max_rows)
    options = replace(
        options,
        step_tokens=rows,
        max_sequences=max(steps.SEQUENCES, min(sequences, rows)),
        max_context=None,
        kv_cache_size="auto",
    )
    counts = steps.row_counts(rows, ops.platform.graphs)
    with substitute_backend(cast(Backend, ops)):
        if checkpoint.config.get("model_type") == "whisper":
            _run_speech(Whisper(checkpoint, replace(options, max_sequences=1)))
        elif is_pooling(checkpoint):
            _run_pooling(PoolingModel(checkpoint, read_recipe(checkpoint), options), counts)
        elif spec := encoder_decoder_spec(Config(checkpoint.config)):
            _run_encoder_decoder(ops, checkpoint, spec, options, counts)
        else:
            _run_decoder(ops, FirstRank(checkpoint, options), options, counts)


def _run_decoder(ops: ComparingBackend, model: FirstRank, options: EngineOptions, counts: list[int]) -> None:
    model.allocate(steps.PAGES, None, steps.SEQUENCES)
    for chunks, rank in zip(steps.steps(counts, model.vocab_size, model.max_context), cycle(ADAPTER_RANKS)):
        model.forward(StepPlan(chunks))
        tokens = [token for chunk in chunks for token in chunk.tokens]
        model.head(rows := range(min(len(tokens), options.max_sequences)))
        if options.speculation == "head":
            model.draft(tokens, rows)
        model.forward_adapted(len(tokens), rank)
    ops.compare_sampling(model.vocab_size, steps.draws(model.vocab_size))
    if largest := model.largest_media():
        deque(model.encode(largest), maxlen=0)


def _run_encoder_decoder(
    ops: ComparingBackend, checkpoint: Checkpoint, spec: EncoderDecoderSpec, options: EngineOptions, counts: list[int]
) -> None:
    """Each chunk's tokens are the decoder's. Its prompt is longer, so that no two passes count as one case."""
    context = min(spec.context, options.step_tokens + 2)
    rows = options.step_tokens + (steps.SEQUENCES + 1) * PAGE_TOKENS
    model = EncoderDecoderModel(checkpoint, spec, replace(options, max_context=context, step_tokens=rows))
    model.allocate(3 * steps.PAGES)
    for chunks in steps.steps(counts, model.vocab_size, context - 1):
        prompts, answers = [], []
        for chunk in chunks:
            padded = [model.vocab_size] * (-(len(chunk.tokens) + 1) % PAGE_TOKENS) + [*chunk.tokens, 0]
            pages = range(chunk.slot, 3 * steps.PAGES, steps.SEQUENCES)
            prompts.append(Chunk(padded, 0, pages, spans=[(0, len(padded))]))
            answers.append(Chunk(chunk.tokens, len(padded), pages))
        model.forward(StepPlan(prompts))
        model.forward(StepPlan(answers))
        model.head(range(min(sum(len(chunk.tokens) for chunk in chunks), options.max_sequences)))
    ops.compare_sampling(model.vocab_size, steps.draws(model.vocab_size))


def _run_speech(model: Whisper) -> None:
    encoder = model.encoder
    deque(model.encode(0, np.zeros((2 * encoder.positions, encoder.bands), np.float32)), maxlen=0)
    prompt = list(range(min(20, model.decoder.positions - 1)))
    model.step([SlotStep(0, 0, [(0, prompt)])])
    model.step([SlotStep(0, len(prompt), [(0, [1])])])


def _run_pooling(model: PoolingModel, counts: list[int]) -> None:
    for chunks in steps.steps(counts, model.trunk.vocabulary, model.trunk.max_context):
        deque(model.run([PoolingInput(np.array(chunk.tokens, np.int32)) for chunk in chunks]), maxlen=0)
