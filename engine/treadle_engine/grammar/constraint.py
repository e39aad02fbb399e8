"""What the step loop needs of a grammar."""

from collections.abc import Sequence
from typing import Protocol, Self

import numpy as np
from numpy.typing import NDArray


class Matcher(Protocol):
    """A state in a compiled grammar, as llguidance and xgrammar give it. A method that fails raises `SchemaError`."""

    def fill_mask(self, mask: NDArray[np.int32]) -> None:
        """Set bit t % 32 of word t // 32 for each token allowed next, and clear the rest.

        End-of-sequence tokens are allowed exactly where the grammar may end.
        """

    def accept(self, token: int) -> bool:
        """Move past a token that is not an end-of-sequence token. False if the grammar does not allow it."""

    def is_finished(self) -> bool:
        """True when the text is complete and nothing but the end of the sequence may follow."""

    def fork(self) -> Self:
        """An independent copy in the same state."""


class Constraint(Matcher, Protocol):
    """One sequence's state in a compiled grammar."""

    def forced_tokens(self) -> Sequence[int]:
        """The tokens that must come next, as the model would expect them split. Does not move past them."""
