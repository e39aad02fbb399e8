"""A response's whole conversation: what is stored of it, and as much as fits in the context."""

import sys
from bisect import bisect_left
from itertools import chain
from sqlite3 import Connection
from typing import Any

from treadle.server.api.common.body import FieldError
from treadle.server.api.responses.body import InputItem, InputTokensBody, ItemReference
from treadle.server.api.responses.items import is_reference, read_item, stored_form
from treadle.server.calls import HttpCall
from treadle.server.http.bodies import MAX_PUNCTUATION
from treadle.server.http.errors import HttpError
from treadle.server.registry.metering import ServedCore
from treadle.server.store import responses
from treadle.server.store.responses import Item
from treadle.types.request import Request
from treadle_types.errors import ContextLengthError

ANSWER_SHARE = 4  # truncation reserves `max_tokens` for the answer, but at most the context divided by this


async def read_items(body: InputTokensBody, call: HttpCall) -> tuple[list[Item], list[InputItem]]:
    """The whole conversation, as it is stored and as it is read."""
    previous = body.previous_response_id
    given: Any = [{"role": "user", "content": body.input}] if isinstance(body.input, str) else body.input
    if not isinstance(given, list):
        raise FieldError("input", f"must be a string or a list, not {given!r:.60}")
    parsed: dict[int, InputItem] = {}  # by index in the input

    def own_item(index: int, item: Any) -> Item | str:
        """The item, or the id of the stored one that it refers to."""
        if is_reference(item):
            return ItemReference.parse(item, f"input[{index}]").id
        parsed[index] = read_item(item, f"input[{index}]")
        return Item(stored_form(item, parsed[index]))

    added = await call.offload(lambda: [own_item(index, item) for index, item in enumerate(given)])
    items = [item for item in added if isinstance(item, Item)]
    if previous is not None or len(items) < len(added):
        items = await call.database.read(_with_stored, call.owner, previous, added, call.settings.max_body)
        call.hold(sum(item.size for item in items))
    indexed = enumerate(items, len(added) - len(items))  # those of earlier responses have negative indexes
    return items, await call.offload(
        lambda: [parsed.get(n) or read_item(item.body, f"input[{n}]") for n, item in indexed]
    )


def _with_stored(db: Connection, owner: str, previous: str | None, added: list[Item | str], limit: int) -> list[Item]:
    try:
        earlier = [] if previous is None else responses.items(db, owner, previous, with_output=True)
    except HttpError as missing:
        raise HttpError(404, str(missing), "previous_response_not_found", "previous_response_id") from None
    found, size, values = [], 0, 0
    for item in chain(
        earlier, (responses.item(db, owner, entry) if isinstance(entry, str) else entry for entry in added)
    ):
        size, values = size + item.size, values + item.values
        if size > limit or values > MAX_PUNCTUATION:
            exceeded = f"{limit:,} bytes" if size > limit else f"{MAX_PUNCTUATION:,} values"
            raise HttpError(413, f"the stored conversation is larger than the limit of {exceeded}", "request_too_large")
        found.append(item)
    return found


def truncate_to_fit(request: Request, core: ServedCore) -> Request:
    """Drop the oldest turns until the prompt fits. System turns stay, and no result loses its call. This blocks."""
    turns, context = request.turns, core.info.max_context
    max_prompt_tokens = context - min(request.sampling.get("max_tokens", sys.maxsize), max(context // ANSWER_SHARE, 1))

    def starting_at(start: int) -> Request:
        return request.with_turns([turn for n, turn in enumerate(turns) if n >= start or turn.role == "system"])

    def fits(start: int) -> bool:
        try:
            return len(core.prompt_tokens(starting_at(start))) <= max_prompt_tokens
        except ContextLengthError:
            return False

    starts = [n for n, turn in enumerate(turns) if turn.role == "user"]
    if not starts or fits(0):
        return request
    return starting_at(starts[bisect_left(starts, True, hi=len(starts) - 1, key=fits)])
