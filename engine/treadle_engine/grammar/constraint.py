"""What the step loop needs of a grammar."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray


class Constraint(Protocol):
    """One sequence's state in a compiled grammar. A method that fails raises `SchemaError`."""

    def fill_mask(self, mask: NDArray[np.int32]) -> None:
        """Set bit t % 32 of word t // 32 for each token allowed next, and clear the rest.

        End-of-sequence tokens are allowed exactly where the grammar may end.
        """

    def accept(self, token: int) -> bool:
        """Move past a token that is not an end-of-sequence token. False if the grammar does not allow it."""

    def forced_tokens(self) -> Sequence[int]:
        """The tokens that must come next, as the model would expect them split. Does not move past them."""

    def is_finished(self) -> bool:
        """True when the text is complete and nothing but the end of the sequence may follow."""

    def fork(self) -> Constraint:
        """An independent copy in the same state."""


class Matcher(Protocol):
    """What llguidance and xgrammar each supply: a `Constraint` less its forced tokens."""

    def fill_mask(self, mask: NDArray[np.int32]) -> None: ...

    def accept(self, token: int) -> bool: ...

    def is_finished(self) -> bool: ...

    def fork(self) -> Matcher: ...
