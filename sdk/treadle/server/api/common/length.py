"""Refuses a conversation of too many messages before any of them is read."""

from typing import Any

from treadle.concurrency.pacing import pace
from treadle.cores import Info
from treadle_types.errors import ContextLengthError

# Each message takes a token, so no more than the context's size can fit. This many are taken by any model, since a
# request may ask to have them truncated or only counted.
MIN_MESSAGE_LIMIT = 16_384

_NESTED_LISTS = ("content", "tool_calls", "output", "parts", "calls")


def check_message_count(messages: Any, info: Info) -> None:
    if exceeds_count(limit := max(info.max_context, MIN_MESSAGE_LIMIT), messages):
        raise ContextLengthError(
            f"the conversation has more than the limit of {limit:,} messages and parts, "
            f"and the model's context holds {info.max_context} tokens"
        )


def exceeds_count(limit: int, messages: Any) -> bool:
    """Whether unchecked messages of any protocol number more than `limit`. Each part or call counts as one."""
    lists = [messages] if isinstance(messages, list) else []
    count = sum(map(len, lists))
    while lists and count <= limit:
        for message in lists.pop():
            pace()
            if isinstance(message, dict):
                inner = [found for name in _NESTED_LISTS if isinstance(found := message.get(name), list) and found]
                count += max(sum(map(len, inner)) - 1, 0)
                lists += inner
    return count > limit
