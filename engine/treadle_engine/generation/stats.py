"""The generation engine's counters, which the server exports as metrics."""

from dataclasses import dataclass


@dataclass(slots=True)
class Totals:
    """Counters since the model was loaded."""

    forward_passes: int = 0
    computed_tokens: int = 0  # rows of those passes
    started_requests: int = 0  # that have had a step; the next three sum over them
    queued_seconds: float = 0.0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0  # in choices that have ended; includes `forced_tokens`
    forced_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0  # of those drafted


@dataclass(slots=True, kw_only=True)
class Stats(Totals):
    """A snapshot: the totals, further counters, and the current use of the scheduler and caches."""

    encoded_items: int
    reused_items: int  # media items that were already in the encoder cache, or on their way
    preemptions: int
    requests: int
    sequences_running: int
    sequences_waiting: int
    pages: int
    pages_free: int  # held by no sequence; includes `pages_cached`
    pages_cached: int
    window_pages_held: int
    slots_held: int
    encoder_cache_bytes: int
