"""Keeps a model to the process that loaded it. A forked child has a copy of its memory, but none of its threads."""

import os

from treadle_types.errors import ModelError


class OwningProcess:
    """Remembers the process that created it."""

    def __init__(self) -> None:
        self._pid = os.getpid()

    @property
    def is_current(self) -> bool:
        return self._pid == os.getpid()

    def check(self) -> None:
        """Raise `ModelError` in any other process."""
        if not self.is_current:
            raise ModelError(
                "the model was loaded before this process was forked, and cannot run here; create the LLM in each "
                "worker (in a pool's initializer, or without gunicorn's --preload), or use `treadle serve`"
            )
