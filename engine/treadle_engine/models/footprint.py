"""How large a decoder's matrices are, and how much of them one token uses."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from treadle_engine.quantization.formats import MatrixFormat


class Footprint(NamedTuple):
    """Counts of parameters and bytes, from which speed is estimated."""

    total: int  # parameters
    stored_bytes: int
    count_per_prompt_token: int  # a prompt's tokens skip the head
    count_per_token: int
    bytes_per_token: int
    count_by_number: Counter[str]  # the layers' parameters that one token uses, by `native_number`


def footprint(layers: Sequence[MatrixFormat], head: Sequence[MatrixFormat], experts_per_token: int) -> Footprint:
    """Totals the formats of the layers' matrices and of the head's."""

    def count(forms: Sequence[MatrixFormat], experts: int) -> int:
        return sum(min(form.experts, experts) * form.rows * form.inputs for form in forms)

    def size(experts: int) -> int:
        return sum(min(f.experts, experts) * f.rows * f.row_bytes for f in all_matrices)

    all_matrices = [*layers, *head]
    every_expert = max(form.experts for form in all_matrices)
    return Footprint(
        count(all_matrices, every_expert),
        size(every_expert),
        count(layers, experts_per_token),
        count(all_matrices, experts_per_token),
        size(experts_per_token),
        sum((Counter({form.native_number: count([form], experts_per_token)}) for form in layers), Counter()),
    )
