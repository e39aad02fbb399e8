"""A routing key that is the same in every turn of a conversation, so that Ray sends them all to one replica."""

import hashlib
from collections.abc import Iterator, Mapping
from typing import Any

from treadle.cores.remote.wire import JOB_ROUTE

TURNS_FIELD = {
    "/v1/chat/completions": "messages",
    "/v1/messages": "messages",
    "/v1/responses": "input",
    "/v1/completions": "",  # it has none, but may have a `prompt_cache_key`
    JOB_ROUTE: "",
}
# Clients and the store add, drop or move these between turns, and the model sees none of them.
_IGNORED_KEYS = {"type", "role", "id", "status", "cache_control", "annotations"}


def conversation_key(path: str, body: Mapping[str, Any]) -> str | None:
    """Hash `prompt_cache_key`, or else the text up to the end of the first user turn. None if there is neither."""
    texts = [key] if isinstance(key := body.get("prompt_cache_key"), str) and key else _opening_texts(path, body)
    if not texts:
        return None
    digest = hashlib.sha256()
    for text in texts:
        digest.update(text.encode(errors="replace"))
    return digest.hexdigest()


def _opening_texts(path: str, body: Mapping[str, Any]) -> list[str]:
    match body:
        case {"request": {"prompt": {"turns": list(turns)}}, "sizes": list(sizes)} if path == JOB_ROUTE:
            turns = _through_first_user_turn(turns)
            texts = list(_texts(turns))
            # Files follow the JSON, where each is a `Content`. The first one's size tells them apart well enough.
            return [*texts, *map(str, sizes[:1])] if "Content" in texts else texts
    given = body.get(TURNS_FIELD[path])
    return list(_texts(_through_first_user_turn(given) if isinstance(given, list) else given))


def _through_first_user_turn(turns: list[Any]) -> list[Any]:
    users = (index for index, turn in enumerate(turns) if isinstance(turn, dict) and turn.get("role") == "user")
    return turns[: next(users, len(turns)) + 1]


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from _texts(item)
    elif isinstance(value, dict):
        for name in sorted(value.keys() - _IGNORED_KEYS):
            yield from _texts(value[name])
