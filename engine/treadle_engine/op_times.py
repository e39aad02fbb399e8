"""Times each op of a decoder's step on the native backend, beside the least time that the CPU's limits allow."""

from dataclasses import dataclass
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from treadle_engine.backends.base import Heads, Step
from treadle_engine.backends.cpu import native
from treadle_engine.backends.native import NativeBackend, PackedMatrix
from treadle_engine.generation.engine import Engine
from treadle_engine.models.eagle.model import ModelWithEagle
from treadle_engine.models.inputs import InputBuffers, first_rows
from treadle_engine.models.layers.base import ForwardContext, Workspace
from treadle_engine.models.model import Model
from treadle_engine.scheduling.pages import pages_for
from treadle_engine.scheduling.plan import Chunk
from treadle_engine.speed import PREFILL_TOKENS, measure_multiply_limit, measure_read_limit
from treadle_types.errors import ModelError

REPEATS = {"prefill": 3, "decode": 16}


@dataclass(frozen=True, slots=True)
class OpTime:
    """How long one op took, and how long it had to take."""

    kind: str  # the op's name, and for a product its matrix's size
    layer: str  # a layer's index, "inputs" or "head"
    seconds: float
    min_seconds: float  # by the multiply or the read limit, whichever allows less; 0 if the op's work is not counted


class RecordedOp(NamedTuple):
    """One op of a step, which can be run again alone, with the work that it does."""

    kind: str
    layer: str
    run: Step
    rows: int
    operations: list[tuple[str, int]]  # how many, for each number format
    bytes_read: int


class OpRecorder(NativeBackend):
    """Records each op as a program of its own, and counts its work."""

    def __init__(self, isa: str, invariant: bool) -> None:
        super().__init__(isa, invariant)
        self.layer = "inputs"
        self.ops: list[RecordedOp] = []

    def _call(self, op: str, out: Tensor, *arguments: Any) -> None:
        program, rows = native.Program(self.isa, self._invariant), len(out)
        getattr(program, op)(out, *arguments)
        kind, operations, size = op, [], 0
        if op in ("linear", "moe", "latent_prepare"):
            forms = [argument.form for argument in arguments if isinstance(argument, PackedMatrix)]
            top_k = arguments[5] if op == "moe" else 1
            for form in forms:
                operations.append((form.native_number, 2 * rows * min(form.experts, top_k) * form.rows * form.inputs))
                size += min(form.experts, rows * top_k) * form.rows * form.row_bytes
            kind += f" {forms[0].inputs} to {forms[0].rows}" if op == "linear" else ""
        elif op == "attention":
            _, heads, cache, _, batch, _, window, *_ = arguments
            operations, size = _attention_work(heads, cache, batch.positions.tolist(), window)
        self.ops.append(RecordedOp(kind, self.layer, program.run, rows, operations, size))


def measure_ops(engine: Engine) -> dict[str, list[OpTime]]:
    """Times the ops of a prompt's step, and of the step for the token after it. The engine must be idle.

    The steps have buffers and caches of their own. Every layer gets every row, and the head gets the last.
    """
    model = engine.model
    if isinstance(model, ModelWithEagle):
        raise ModelError("ops are not timed with an EAGLE head; leave draft_model unset")
    if type(model) is not Model or not isinstance(model.backend, NativeBackend):
        raise ModelError(
            "ops are timed only for a decoder on Treadle's own layers, in one process, on the native backend"
        )
    length = min(PREFILL_TOKENS, engine.max_context - 1)
    pages = range(pages_for(length + 1))
    caches = {
        layer.index: model.new_cache(layer, 1 if layer.cache_kind == "state" else len(pages))
        for layer in model.decoder.layers
    }
    tokens = np.random.default_rng(0).integers(model.vocab_size, size=length + 1).tolist()
    chunks = {
        "prefill": Chunk(tokens[:length], 0, pages, unread=length - 1),
        "decode": Chunk(tokens[length:], length, pages),
    }
    timed = {}
    for step, chunk in chunks.items():
        recorder = OpRecorder(model.backend.isa, engine.options.deterministic)
        stream = _record(model, recorder, chunk, caches)
        timed[step] = recorder.ops, _fastest(recorder.ops, stream, REPEATS[step])

    read = measure_read_limit()
    numbers = {number for op in timed["decode"][0] for number, _ in op.operations}
    multiply = {number: measure_multiply_limit(number) for number in numbers}

    def least(op: RecordedOp) -> float:
        return max(op.bytes_read / read, sum(count / multiply[number] for number, count in op.operations))

    return {
        step: [OpTime(op.kind, op.layer, measured, least(op)) for op, measured in zip(ops, seconds, strict=True)]
        for step, (ops, seconds) in timed.items()
    }


def _attention_work(
    heads: Heads, cache: Tensor, positions: list[int], window: int
) -> tuple[list[tuple[str, int]], int]:
    seen = [min(position + 1, window or position + 1) for position in positions]
    cached = seen[0] + len(positions) - 1
    return [("float32", 4 * heads.queries * heads.size * sum(seen))], pages_for(cached) * cache[0].nbytes


def _record(model: Model, recorder: OpRecorder, chunk: Chunk, caches: dict[int, list[Tensor]]) -> Tensor:
    """Records one step, and returns its residual stream, which holds the tokens' embeddings."""
    decoder, rows, spec = model.decoder, len(chunk.tokens), model.decoder.spec
    axes = max((len(rope.frequencies) for rope in decoder.frequencies), default=1)
    inputs = InputBuffers(rows, len(chunk.pages), axes=axes, windows=False, spans=False, slots=True, unread=True)
    inputs.fill([chunk])
    workspace = Workspace(recorder, rows)
    ctx = ForwardContext(workspace, inputs.batch(rows), inputs.batch(rows), caches)
    decoder.transform(ctx, [], torch.from_numpy(inputs.tokens), first_rows(inputs.axes, rows), None)
    for layer in decoder.layers:
        recorder.layer = str(layer.index)
        decoder.run_layers(ctx, [layer], None)
    recorder.layer, stream, last = "head", ctx.buffer("stream", spec.width), torch.tensor([rows - 1], dtype=torch.int32)
    decoder.head(workspace, recorder.buffer(1, spec.vocabulary), stream, last, decoder.head_norm)
    table, tokens = decoder.embeddings, list(chunk.tokens)
    return stream.copy_((table[tokens] if isinstance(table, Tensor) else table(tokens)) * spec.embedding_scale)


def _fastest(ops: list[RecordedOp], stream: Tensor, repeats: int) -> list[float]:
    """Each op's least seconds. Whole steps are repeated, so that weights come from memory as they do in use."""
    embeddings, seconds = stream.numpy().copy(), [float("inf")] * len(ops)
    for _ in range(repeats):
        stream.numpy()[:] = embeddings
        for index, op in enumerate(ops):
            start = perf_counter()
            op.run(op.rows)
            seconds[index] = min(seconds[index], perf_counter() - start)
    return seconds
