"""Tokens to text as they come, in whole characters, up to a stop string."""

from codecs import utf_8_decode
from collections.abc import Collection, Sequence

from treadle_engine.tokenizer import Tokenizer


class Detokenizer:
    """The pieces it returns join to the decode of all the tokens, cut before the first stop string.

    `opens_text` says that nothing precedes the tokens; otherwise the first one keeps its leading space.
    """

    __slots__ = (
        "_held", "_hidden", "_initials", "_opens_text", "_stops", "_tokenizer", "characters", "partial", "stopped",
    )  # fmt: skip

    def __init__(
        self, tokenizer: Tokenizer | None, hidden: Collection[int], stops: Sequence[str], opens_text: bool
    ) -> None:
        self.characters = 0  # decoded so far, held back or not
        self.stopped: str | None = None  # the stop string that was met
        self.partial = b""  # the start of a character
        self._tokenizer = tokenizer
        self._hidden = hidden
        self._opens_text = opens_text
        self._stops = stops
        self._initials = {stop[0] for stop in stops}
        self._held = ""  # the start of a stop string, perhaps

    def push(self, token: int, may_stop: bool = True) -> str:
        if self._tokenizer is None or token in self._hidden:
            return ""
        if self._opens_text:
            data, self._opens_text = self._tokenizer.opening_bytes(token), False
        else:
            data = self.partial + self._tokenizer.token_bytes(token)
        if data.isascii():
            text = data.decode()
        else:
            text, used = utf_8_decode(data, "replace", False)
            self.partial = data[used:]
        self.characters += len(text)
        if self._held or (self._stops and not self._initials.isdisjoint(text)):
            return self._release(text, may_stop)
        return text

    def finish(self) -> str:
        """What was held back, now that nothing follows."""
        return "" if self.stopped else self._held + self.partial.decode(errors="replace")

    def _release(self, new: str, may_stop: bool) -> str:
        text = self._held + new
        if may_stop:
            starts = [text.find(stop, max(0, len(self._held) - len(stop) + 1)) for stop in self._stops]
            if max(starts) >= 0:
                start, self.stopped = min(pair for pair in zip(starts, self._stops, strict=True) if pair[0] >= 0)
                return text[:start]
        for safe, character in enumerate(text):
            if character in self._initials and any(stop.startswith(text[safe:]) for stop in self._stops):
                self._held = text[safe:]
                return text[:safe]
        self._held = ""
        return text
