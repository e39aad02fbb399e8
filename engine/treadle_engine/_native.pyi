"""The extension built from csrc/bindings.cpp."""

import enum
from collections.abc import Sequence

from torch import Tensor

from treadle_engine.backends.sampling import SampleInput

Number = enum.Enum("Number", ["float32", "bfloat16", "float16", "int8", "int4", "fine", "fp8"])
Levels = enum.Enum("Levels", ["integer", "fp4", "fp8", "natural", "iq4", "nf4", "bnb_fp4"])
Activation = enum.Enum(
    "Activation",
    ["none", "silu", "gelu", "gelu_tanh", "relu", "quick_gelu", "sigmoid", "tanh", "clamped_silu", "gegelu"],
)

class Matrix:
    def __init__(self, number: Number, gated: bool, *sizes_and_arrays: object) -> None: ...

class Program:
    """Also has a method for each op of `Backend`, which appends that op."""

    def __init__(self, isa: str, invariant: bool) -> None: ...
    def run(self, rows: int) -> None: ...

def sample(isa: str, logits: Tensor, draws: Sequence[SampleInput]) -> list[tuple[int, float]]: ...
def read_memory(isa: str, data: Tensor) -> float: ...
def multiply_in_cache(isa: str, number: Number) -> float: ...
def set_thread_count(count: int) -> None: ...
def instruction_sets() -> list[tuple[str, bool]]: ...
