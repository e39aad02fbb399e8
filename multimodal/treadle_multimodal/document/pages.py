"""Which pages of a file were asked for."""

from treadle_multimodal.io.policy import MediaPolicy
from treadle_types.errors import MediaError


def chosen_pages(ranges: str | None, count: int, name: str, policy: MediaPolicy) -> list[int]:
    """Parses page ranges into unique indices from 0, in order. A range may end past the last page, but not start."""
    chosen: dict[int, None] = {}
    for piece in dict.fromkeys((ranges or "1-").split(",")):
        first, dash, last = piece.partition("-")
        if int(first) > count:
            raise MediaError(f"{name} has {count:,} page{'s' * (count != 1)}, so there is no page {first}")
        numbers = range(int(first) - 1, min(int(last or count) if dash else int(first), count))
        chosen |= dict.fromkeys(numbers[: policy.max_pages + 1])
        if len(chosen) > policy.max_pages:
            raise MediaError(f"{name} has more than the limit of {policy.max_pages:,} pages; ask for some of them")
    return list(chosen)
