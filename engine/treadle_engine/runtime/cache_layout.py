"""Divides the cache's memory between full layers, windowed layers and recurrent states."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from treadle_engine.options import EngineOptions
from treadle_engine.scheduling.pages import pages_for
from treadle_engine.scheduling.plan import PAGE_TOKENS

if TYPE_CHECKING:
    from treadle_engine.models.model import Model

MIN_SLOTS = 2  # a sequence's own, and the snapshot that it starts from
IDLE_SLOTS = 8


class CacheLayout(NamedTuple):
    """How many pages and recurrent-state slots the cache has."""

    pages: int
    window_pages: int | None  # None when windowed layers share `pages`
    slots: int
    idle_limit: int | None  # see `Pool`; None for no limit
    longest: int  # the most tokens that one sequence can hold


def lay_out(model: Model, options: EngineOptions, pages: int, idle_limit: int) -> CacheLayout:
    """Split a budget of `pages`, each covering every layer, between the three kinds of cache."""
    idle, slots = (idle_limit if idle_limit < pages else None), 0
    if model.state_bytes:
        affordable = pages * model.page_bytes // 2 // model.state_bytes
        slots = max(MIN_SLOTS, min(affordable, 2 * options.max_sequences + IDLE_SLOTS))
        pages -= min(pages // 2, -(-slots * model.state_bytes // model.page_bytes))
    context = pages_for(model.max_context)
    window_span = pages_for(model.window + options.step_tokens) + 1  # the most that one sequence holds
    if not model.window or window_span >= min(context, pages):
        return CacheLayout(pages, None, slots, idle, pages * PAGE_TOKENS)
    window_pages = min(pages, options.max_sequences * window_span + idle_limit)
    if pages < context:  # memory is short: shrink the window pool so that a long sequence fits
        window_pages = min(window_pages, max(window_span, pages // 2))
    left = pages * model.page_bytes - window_pages * model.window_page_bytes
    full_bytes = max(1, model.page_bytes - model.window_page_bytes)
    pages = min(left // full_bytes, max(pages, options.max_sequences * context))
    return CacheLayout(pages, window_pages, slots, idle, pages * PAGE_TOKENS)
