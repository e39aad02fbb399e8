"""The extension built from csrc/bindings.cpp."""

import enum
from collections.abc import Sequence

from torch import Tensor

from treadle_engine.backends.sampling import Draw

Number = enum.Enum("Number", ["float32", "bfloat16", "float16", "int8", "int4"])
Activation = enum.Enum("Activation", ["none", "silu", "gelu", "gelu_tanh", "relu"])

class Matrix:
    def __init__(self, number: Number, gated: bool, *sizes_and_arrays: int | Tensor | None) -> None: ...

class Program:
    """Also has a method for each op of `Backend`, which appends that op."""

    def __init__(self, isa: str) -> None: ...
    def run(self, rows: int) -> None: ...

def sample(isa: str, logits: Tensor, draws: Sequence[Draw]) -> list[tuple[int, float]]: ...
def set_thread_count(count: int) -> None: ...
def instruction_sets() -> list[tuple[str, bool]]: ...
