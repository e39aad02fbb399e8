"""The media of one prompt: each item becomes text and placeholders, and the placeholders become their tokens."""

import hashlib
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from treadle.render.draft import Placeholder
from treadle.render.length import context_length_error
from treadle.render.media.layout import MediaLayout
from treadle.render.media.slots import PromptSlot
from treadle.render.prompt import OpenedMedia, PromptMedia
from treadle_multimodal import Plan, load, locate_item
from treadle_types.errors import MediaError, RequestError
from treadle_types.media import Media

CONTEXT_SHARE = 0.75  # of the remaining context, which a long document or video may fill


class MediaPlacer:
    """Tracks one prompt's media through three steps: `read` each item, `expand` the text, `locate` the tokens."""

    def __init__(self, layout: MediaLayout, context: int, limit: int, items: int) -> None:
        layout.policy.check_items(items)
        self._layout, self._context, self._limit, self._items = layout, context, limit, items
        self._slots: list[PromptSlot] = []
        self._rows = 0

    def read(self, media: Media) -> list[str]:
        """An item's text and placeholders. They must keep their order in the prompt."""
        if not isinstance(media, OpenedMedia):
            content = locate_item(media, self._layout.policy)
            media = OpenedMedia(media, content.name, load(replace(media, source=content), self._layout.policy))
        pieces = self._layout.pieces(
            media, available_tokens=int((self._context - self._rows) * CONTEXT_SHARE / self._items)
        )
        self._items -= 1
        slots = [piece for piece in pieces if isinstance(piece, PromptSlot)]
        self._slots += slots
        self._rows += sum(slot.rows for slot in slots)
        if self._rows > self._limit:
            raise context_length_error(self._rows, self._limit, "at least ")
        return [piece.placeholder if isinstance(piece, PromptSlot) else piece for piece in pieces]

    def expand(self, text: str) -> str:
        """Replaces each placeholder in the rendered text with its plan's text."""
        if not self._slots:
            return text
        wanted: list[Placeholder] = [slot.placeholder for slot in self._slots]
        first, *rest = re.split(f"({'|'.join(map(re.escape, sorted(set(wanted), key=len, reverse=True)))})", text)
        if rest[::2] != wanted:
            raise RequestError(
                f"the chat template does not write the messages' {len(wanted)} pictures or recordings in their order"
            )
        return first + "".join(slot.plan.text + after for slot, after in zip(self._slots, rest[1::2], strict=True))

    def locate(self, token_ids: Sequence[int], control_ids: Mapping[str, int]) -> list[tuple[Plan, PromptMedia]]:
        """Finds the token positions of each embedding, and computes its cache key."""
        places: dict[str, Iterator[int]] = {}
        for token in {slot.token for slot in self._slots}:
            if (token_id := control_ids.get(token)) is None:
                raise MediaError(f"{self._layout.model} cannot take this media: its tokenizer has no {token}")
            places[token] = iter([place for place, found in enumerate(token_ids) if found == token_id])
        located = []
        for slot in self._slots:
            described = f"{slot.identity} {slot.placeholder.kind} {slot.plan.grid} {slot.plan.options}"
            positions = [next(places[slot.token]) for _ in range(slot.rows)]
            key = hashlib.sha256(described.encode()).hexdigest()
            is_sound = slot.placeholder.kind == "audio"
            located.append((slot.plan, PromptMedia(key, positions, slot.tensors, slot.embedding, is_sound)))
        return located
