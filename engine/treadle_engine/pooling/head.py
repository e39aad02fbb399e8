"""From tokens' states to one row for each input: pooling, then the checkpoint's dense layers."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from treadle_engine.pooling.recipe import LayerNorm, LogitScore, Recipe, Stage
from treadle_engine.pooling.trunk import PoolingInput, Rows
from treadle_engine.quantization.formats import MatrixFormat
from treadle_engine.weights.loader import WeightLoader
from treadle_types.errors import ModelError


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


class Head:
    def __init__(self, recipe: Recipe, loader_of: Callable[[str], WeightLoader], width: int, max_inputs: int) -> None:
        self._recipe, self.width = recipe, width * len(recipe.modes)
        self._stages: list[tuple[Callable[[Tensor, Tensor], None], Tensor, Tensor]] = []
        for stage in recipe.stages:
            self._add(stage, loader_of(stage.folder), max_inputs)

    def __call__(self, batch: Sequence[PoolingInput], states: Tensor) -> Rows:
        """Return [inputs, width] from the batch's [tokens, hidden] states. Only that result leaves the device."""
        packed, count = states.numpy() if states.is_cpu else states, len(batch)  # NumPy's small calls are quicker
        bounds = pairwise(accumulate((len(tokens.ids) for tokens in batch), initial=0))
        parts = [
            part
            for tokens, (start, end) in zip(batch, bounds, strict=True)
            for part in self._pool(tokens, packed[start:end])
        ]
        rows = (torch.from_numpy(np.array(parts, np.float32)) if states.is_cpu else torch.stack(parts)).view(count, -1)
        for op, out, x in self._stages:
            op(out[:count], x[:count].copy_(rows))
            rows = out[:count]
        return np.array(rows.float().cpu().numpy())

    def _add(self, stage: Stage, loader: WeightLoader, max_inputs: int) -> None:
        ops, inputs = loader.backend, self.width
        op: Callable[[Tensor, Tensor], None]
        if isinstance(stage, LayerNorm):
            op = partial(ops.norm, norm=loader.norm("norm", inputs, 1e-5, centred=True))
        elif isinstance(stage, LogitScore):
            self.width, weight = 1, _logit_score_weight(stage, loader, inputs)
            op = partial(ops.linear, matrix=ops.matrix(MatrixFormat("float32", 1, inputs), lambda: weight))
        else:
            self.width = stage.outputs
            bias = loader.vector(f"{stage.name}.bias", self.width) if stage.bias else None
            # Never quantized: it is small, and nothing after it averages its errors away.
            form = MatrixFormat(loader.dtype, self.width, inputs)
            matrix = loader.matrix({f"{stage.name}.weight": (self.width, inputs)}, form, bias)
            op = partial(ops.linear, matrix=matrix, activation=stage.activation)
        self._stages.append((op, ops.buffer(max_inputs, self.width), ops.buffer(max_inputs, inputs)))

    def _pool(self, tokens: PoolingInput, states: Rows | Tensor) -> list[Any]:
        end = len(states)
        while end > 1 and tokens.ids[end - 1] == self._recipe.padding:
            end -= 1
        first = min(tokens.prompt, end - 1)
        return [REDUCTIONS[mode](states[first:end], first) for mode in self._recipe.modes]


def _logit_score_weight(score: LogitScore, loader: WeightLoader, width: int) -> Tensor:
    name = loader.first_of("lm_head.weight", "model.embed_tokens.weight", "embed_tokens.weight")
    table = loader.table(name, loader.shape(name)[0], width)
    tokens = [score.yes] if score.no is None else [score.yes, score.no]
    if not all(type(token) is int and 0 <= token < len(table) for token in tokens):
        raise ModelError(f"LogitScore must name tokens of the model, not {tokens!r:.60}")
    rows = table[tokens].float()
    return rows[:1] - rows[1:].sum(0)
