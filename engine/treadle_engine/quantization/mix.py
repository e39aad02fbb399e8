"""Chooses which matrices of an int4 model get more than 4 bits, from their shapes and their places in the model."""

from dataclasses import dataclass

from treadle_engine.quantization.formats import SUPERBLOCK, MatrixFormat

SENSITIVE_SHARES = {"int8": 0.065, "int6": 0.1}  # of all weights: each adds about a quarter of a bit a weight, or less
SMALL_MODEL = 500_000_000  # weights


@dataclass
class Int4Mix:
    """Spends about as many bytes as GGUF's Q4_K_M does, where rounding costs most.

    A GPU would hold codes of 5 and 6 bits as bytes, so without `any_bits` there are only int4 and int8.
    """

    weights: int  # in the whole model
    any_bits: bool
    spent: float = 0.0  # weights of sensitive matrices so far
    parts: int = 1  # processes among which the rest of the share is divided
    last_layer: str | None = None  # the prefix of its weights' names
    width: int = 0  # of a decoder's hidden states

    @property
    def is_small_decoder(self) -> bool:
        """Small models lose most to rounding. Q4_K_M also gives 6 bits a weight to those that its blocks do not fit."""
        return self.any_bits and self.weights < SMALL_MODEL and self.width % SUPERBLOCK != 0

    @property
    def average_bits(self) -> float:
        """About what a weight of the whole model takes, with scales."""
        return 6.2 if self.is_small_decoder else 5

    @property
    def medium(self) -> str:
        """The format for the matrices that give an MLP's or attention's output, and for the head's rare tokens."""
        return "int6" if self.is_small_decoder else "int5" if self.any_bits else "int4"

    def sensitive(self, weights: int) -> str | None:
        """The format for a matrix whose errors cost most for its size, or None if their share would be exceeded."""
        number = "int6" if self.any_bits else "int8"
        if self.spent + weights * self.parts > SENSITIVE_SHARES[number] * self.weights:
            return None
        self.spent += weights * self.parts
        return "int8" if self.is_small_decoder else number

    def ordinary(self, name: str, form: MatrixFormat) -> str:
        """The format for any other matrix. `name` is that of its weight."""
        if not self.any_bits:
            return "int4"
        if self.last_layer and name.startswith(self.last_layer):
            return "int6"
        # An MLP's first matrix has half of a model's weights, and its errors cost least.
        if form.gated or (form.experts == 1 and form.outputs > form.inputs):
            return "int5" if self.is_small_decoder else "int4"
        return self.medium
