"""From tokens' states to results: pooling or picking the scored tokens, then the checkpoint's dense layers."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from treadle_engine.pooling.recipe import LayerNorm, LogitScore, Recipe, Stage
from treadle_engine.pooling.trunk import PoolingInput, Rows
from treadle_engine.quantization.formats import MatrixFormat
from treadle_engine.weights.loader import WeightLoader
from treadle_types.errors import ModelError

SCORED_ROWS = 512  # tokens that go through the token head at once


def _weighted_mean(states: Any, first: int) -> Any:
    if not isinstance(states, Tensor):
        return np.average(states, 0, np.arange(len(states)) + first + 1)
    weights = torch.arange(first + 1, first + 1 + len(states), dtype=states.dtype, device=states.device)
    return (states * weights[:, None]).sum(0) / weights.sum()


# Of one input's states, given the position of the first. They are an array on a CPU, and otherwise a tensor.
REDUCTIONS: dict[str, Callable[[Any, int], Any]] = {
    "cls": lambda states, _: states[0],
    "lasttoken": lambda states, _: states[-1],
    "max": lambda states, _: states.amax(0) if isinstance(states, Tensor) else states.max(0),
    "mean": lambda states, _: states.sum(0) / len(states),
    "mean_sqrt_len_tokens": lambda states, _: states.sum(0) / len(states) ** 0.5,
    "weightedmean": _weighted_mean,
}


class HeadLayers:
    """Dense layers and norms, run on at most `max_rows` rows at a time."""

    def __init__(
        self, stages: Sequence[Stage], loader_of: Callable[[str], WeightLoader], width: int, max_rows: int
    ) -> None:
        self.width, self._max_rows = width, max_rows
        self._stages: list[tuple[Callable[[Tensor, Tensor], None], Tensor, Tensor]] = []
        for stage in stages:
            self._add(stage, loader_of(stage.folder))

    def __call__(self, inputs: Tensor) -> Rows:
        blocks = []
        for rows in inputs.split(self._max_rows):
            for op, out, x in self._stages:
                op(out[: len(rows)], copy_rows(x[: len(rows)], rows))
                rows = out[: len(rows)]
            blocks.append(np.array(rows.float().cpu().numpy()))
        return np.concatenate(blocks)

    def _add(self, stage: Stage, loader: WeightLoader) -> None:
        ops, inputs = loader.backend, self.width
        op: Callable[[Tensor, Tensor], None]
        if isinstance(stage, LayerNorm):
            op = partial(ops.norm, norm=loader.norm(stage.name, inputs, stage.eps, centred=True, bias=stage.bias))
        elif isinstance(stage, LogitScore):
            self.width, weight = 1, _logit_score_weight(stage, loader, inputs)
            op = partial(ops.linear, matrix=ops.matrix(MatrixFormat("float32", 1, inputs), lambda: weight))
        else:
            self.width = stage.outputs
            bias = loader.vector(f"{stage.name}.bias", self.width) if stage.bias else None
            # Never quantized: it is small, and nothing after it averages its errors away.
            matrix = loader.float_linear(f"{stage.name}.weight", (self.width, inputs), bias)
            op = partial(ops.linear, matrix=matrix, activation=stage.activation)
        self._stages.append((op, ops.buffer(self._max_rows, self.width), ops.buffer(self._max_rows, inputs)))


class PoolingHead:
    """Gives a pooled row for an input, or a row for each of its `scored` tokens."""

    def __init__(self, recipe: Recipe, loader_of: Callable[[str], WeightLoader], width: int, max_inputs: int) -> None:
        self._recipe = recipe
        self._pooled = HeadLayers(recipe.stages, loader_of, width * len(recipe.modes), max_inputs)
        self._scored = HeadLayers(recipe.token_head.stages if recipe.token_head else (), loader_of, width, SCORED_ROWS)
        self.width = self._pooled.width

    def __call__(self, batch: Sequence[PoolingInput], states: Tensor) -> list[Rows]:
        """Return each input's rows from the batch's [tokens, hidden] states. Only those leave the device."""
        packed = states.numpy() if states.is_cpu else states  # NumPy's small calls are quicker
        parts: list[Any] = []
        places: list[int] = []
        start = 0
        for tokens in batch:
            if tokens.scored is None:
                parts += self._pool(tokens, packed[start : start + len(tokens.ids)])
            else:
                places += (start + tokens.scored).tolist()
            start += len(tokens.ids)
        pooled = scored = np.empty((0, 0), np.float32)
        if parts:
            joined = torch.from_numpy(np.array(parts, np.float32)) if states.is_cpu else torch.stack(parts)
            pooled = self._pooled(joined.view(len(parts) // len(self._recipe.modes), -1))
        if places:
            scored = self._scored(torch.as_tensor(packed[places]))
        results = []
        for tokens in batch:
            if tokens.scored is None:
                rows, pooled = pooled[:1], pooled[1:]
            else:
                rows, scored = scored[: len(tokens.scored)], scored[len(tokens.scored) :]
            results.append(rows)
        return results

    def _pool(self, tokens: PoolingInput, states: Rows | Tensor) -> list[Any]:
        end = len(states)
        while end > 1 and tokens.ids[end - 1] == self._recipe.padding:
            end -= 1
        first = min(tokens.prompt, end - 1)
        return [REDUCTIONS[mode](states[first:end], first) for mode in self._recipe.modes]


def copy_rows(out: Tensor, rows: Tensor) -> Tensor:
    if out.is_cpu and out.dtype == rows.dtype == torch.float32:
        out.numpy()[:] = rows.numpy()  # torch would start its own threads, beside those of the kernels
        return out
    return out.copy_(rows)


def _logit_score_weight(score: LogitScore, loader: WeightLoader, width: int) -> Tensor:
    name = loader.first_of("lm_head.weight", "model.embed_tokens.weight", "embed_tokens.weight")
    table = loader.table(name, loader.shape(name)[0], width)
    tokens = [score.yes] if score.no is None else [score.yes, score.no]
    if not all(type(token) is int and 0 <= token < len(table) for token in tokens):
        raise ModelError(f"LogitScore must name tokens of the model, not {tokens!r:.60}")
    rows = table[tokens].float()
    return rows[:1] - rows[1:].sum(0)
