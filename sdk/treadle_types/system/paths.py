"""Where Treadle keeps what it can rebuild."""

import os
from pathlib import Path


def cache_folder() -> Path:
    """`$TREADLE_CACHE`, or else `treadle` in the user's cache folder."""
    if chosen := os.environ.get("TREADLE_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "treadle"
