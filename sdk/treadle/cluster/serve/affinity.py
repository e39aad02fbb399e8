"""A name for a request's conversation, which is the same in every turn. Ray sends each name to one replica."""

import hashlib
from collections.abc import Iterator, Mapping
from typing import Any

from treadle.cores.remote.wire import JOB_ROUTE

TURNS = {
    "/v1/chat/completions": "messages",
    "/v1/messages": "messages",
    "/v1/responses": "input",
    "/v1/completions": "",  # it has none, but may have a `prompt_cache_key`
    JOB_ROUTE: "",
}
# Clients and the store add, drop or move these between turns, and the model sees none of them.
_UNSEEN = {"type", "role", "id", "status", "cache_control", "annotations"}


def conversation(path: str, body: Mapping[str, Any]) -> str | None:
    """By `prompt_cache_key`, or else by all that was said up to the end of the user's first turn."""
    said = [key] if isinstance(key := body.get("prompt_cache_key"), str) and key else _opening(path, body)
    if not said:
        return None
    digest = hashlib.sha256()
    for text in said:
        digest.update(text.encode(errors="replace"))
    return digest.hexdigest()


def _opening(path: str, body: Mapping[str, Any]) -> list[str]:
    match body:
        case {"request": {"prompt": {"turns": list(turns)}}, "sizes": list(sizes)} if path == JOB_ROUTE:
            turns = _until_the_user_has_spoken(turns)
            said = list(_texts(turns))
            # Files follow the JSON, where each is a `Content`. The first one's size tells them apart well enough.
            return [*said, *map(str, sizes[:1])] if "Content" in said else said
    given = body.get(TURNS[path])
    return list(_texts(_until_the_user_has_spoken(given) if isinstance(given, list) else given))


def _until_the_user_has_spoken(turns: list[Any]) -> list[Any]:
    users = (place for place, turn in enumerate(turns) if isinstance(turn, dict) and turn.get("role") == "user")
    return turns[: next(users, len(turns)) + 1]


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from _texts(item)
    elif isinstance(value, dict):
        for name in sorted(value.keys() - _UNSEEN):
            yield from _texts(value[name])
