"""Media that must outlive the call that first used it: for retries, agent steps and `Reply.messages`."""

from dataclasses import replace

from treadle_types.media import Media


def is_url(item: Media) -> bool:
    return isinstance(item.source, str) and item.source.lower().startswith(("http://", "https://"))


def is_volatile(item: Media) -> bool:
    """Whether the caller may close or change the source: a file object, a PIL image or an array."""
    return hasattr(item.source, "read") or hasattr(item.source, "__array_interface__")


def fetched(item: Media) -> Media:
    """The same item, holding its bytes."""
    from treadle_multimodal import fetch

    return replace(item, source=fetch(item.source))


def settled(item: Media) -> Media:
    return fetched(item) if is_volatile(item) else item


def as_url(item: Media) -> str:
    if is_url(item) or (isinstance(item.source, str) and item.source.startswith("data:")):
        return str(item.source)
    from treadle_multimodal import data_url

    return data_url(fetched(item).source)
