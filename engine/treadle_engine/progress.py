"""Progress of a model's download and load, on standard error."""

import os
import sys
from typing import Any

from tqdm import tqdm

TERMINAL_DELAY_SECONDS = 1.0
LOG_INTERVAL_SECONDS = 10.0


class ProgressBar(tqdm):  # type: ignore[type-arg]
    """A bar on a terminal, and a whole line now and then in a log. Quick work shows nothing."""

    monitor_interval = 0  # every update reads the clock, so tqdm needs no thread to watch the bar

    def __init__(self, *arguments: Any, name: str = "", **options: Any) -> None:
        """`name` is for the hub's client, which passes one."""
        self._on_terminal = sys.stderr is not None and sys.stderr.isatty()
        options |= {"leave": False, "miniters": 0, "delay": TERMINAL_DELAY_SECONDS}
        if not self._on_terminal:
            options |= {"delay": LOG_INTERVAL_SECONDS, "mininterval": LOG_INTERVAL_SECONDS, "ncols": 0}
        turned_off = os.environ.get("HF_HUB_DISABLE_PROGRESS_BARS", "").upper() in ("1", "ON", "YES", "TRUE")
        if turned_off or sys.stderr is None:
            options["disable"] = True
        super().__init__(*arguments, **options)

    def display(self, msg: str | None = None, pos: int | None = None) -> Any:
        if self._on_terminal:
            return super().display(msg, pos)
        if msg is None:  # otherwise the bar is being erased
            print(self, file=sys.stderr, flush=True)
        return False


def progress_bar(description: str, total: int, unit: str = "") -> ProgressBar:
    return ProgressBar(desc=description, total=total, unit=unit, unit_scale=True)


def format_size(size: float) -> str:
    """Bytes for people, in powers of 1,000 as the hub shows them."""
    return tqdm.format_sizeof(size, "B")
