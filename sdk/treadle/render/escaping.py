"""Keeps users' text from becoming control tokens.

Before a template sees users' text, a mark is put after every character that could be part of a control token's
brackets. Whatever the template then trims, joins, replaces or serializes, a control token with none of those marks is
the template's own. Only these are encoded as tokens. The marks are dropped, and all else is encoded as plain text.
"""

import re
import secrets
from collections.abc import Collection, Iterable, Mapping
from itertools import groupby
from typing import Any

import tokenizers

from treadle_engine import Tokenizer
from treadle_types.errors import RequestError

BRACKETS = "<>[]|｜"
# Added tokens that some vocabularies have only to shorten web pages.
HTML = re.compile(r"</?(table|caption|t(head|body|foot|[rhd])|h[1-6]|blockquote|strong|em|[bius]|su[bp])>")


def random_word() -> str:
    """Returns a random word that no input has. It uses Yi syllables, which `repr` and `upper` leave unchanged."""
    return "".join(chr(0xA000 + secrets.randbelow(1024)) for _ in range(5))


ESCAPE_MARK, _ALIAS = random_word(), random_word()


def escape_word(word: str) -> str:
    """Escapes a word so that a template does not recognize it. The model still receives it unchanged."""
    return "".join(character + ESCAPE_MARK for character in word)


class ControlTokenEscaper:
    """Escapes users' text before templating, and tokenizes the rendered prompt. `ids` has the control tokens."""

    def __init__(self, tokenizer: Tokenizer, markers: Collection[str] = ()) -> None:
        added = tokenizer.raw.get_added_tokens_decoder()
        self.ids: dict[str, int] = {
            token.content: token_id for token_id, token in added.items() if _is_control(token, markers)
        }
        self._brackets = [bracket for bracket in BRACKETS if any(bracket in token for token in self.ids)]
        self._control_token = re.compile(_any_of(self.ids))
        self._unescaped_token = re.compile(_any_of(self.ids, f"(?!{ESCAPE_MARK})"))
        self._aliases = {token: f"{_ALIAS}{token_id};" for token, token_id in self.ids.items()}

        # The same tokenizer (the vocabulary is shared, not copied), but it knows control tokens only by their aliases.
        self._alias_tokenizer = tokenizers.Tokenizer(tokenizer.raw.model)
        self._alias_tokenizer.normalizer = tokenizer.raw.normalizer
        self._alias_tokenizer.pre_tokenizer = tokenizer.raw.pre_tokenizer
        names = {token_id: self._aliases.get(token.content, token.content) for token_id, token in added.items()}
        self._alias_tokenizer.add_tokens([_renamed(added[token_id], name) for token_id, name in names.items()])
        # A vocabulary that holds a control token as a word can reach it from plain text; it is spelled out instead.
        model = self._alias_tokenizer.model
        self._real_ids: dict[int, list[int]] = {
            token_id: [piece.id for letter in token for piece in model.tokenize(letter)]
            for token, token_id in self.ids.items()
            if model.token_to_id(token) == token_id and token != getattr(model, "unk_token", None)
        }
        alias_ids = {
            token.content: alias_id for alias_id, token in self._alias_tokenizer.get_added_tokens_decoder().items()
        }
        self._real_ids |= {alias_ids[name]: [token_id] for token_id, name in names.items()}

    def text(self, text: str) -> str:
        """Escapes one string."""
        text = self._control_token.sub(lambda found: escape_word(found[0]), text)
        for bracket in self._brackets:
            text = text.replace(bracket, bracket + ESCAPE_MARK)
        return text

    def data(self, value: Any, *, keys_are_tags: bool = False) -> Any:
        """Returns an escaped copy of JSON data. `keys_are_tags` is for formats that write keys in brackets."""
        if isinstance(value, str):
            return self.text(str.__str__(value))
        if value is None or isinstance(value, bool):
            return value
        if isinstance(value, int | float):  # a subclass would bring its methods into the sandbox
            return int(value) if isinstance(value, int) else float(value)
        if isinstance(value, list | tuple):
            return [self.data(item, keys_are_tags=keys_are_tags) for item in value]
        if isinstance(value, Mapping):
            key_of = self._tag if keys_are_tags else self.data
            return {key_of(key): self.data(item, keys_are_tags=keys_are_tags) for key, item in value.items()}
        raise RequestError(f"a chat template takes only JSON data, not {type(value).__name__}")

    def _tag(self, key: Any) -> Any:
        return escape_word(key) if f"<{key}>" in self.ids or f"</{key}>" in self.ids else self.data(key)

    def encode(self, text: str) -> list[int]:
        """Tokenizes a rendered prompt. Only unescaped control tokens become their ids."""
        text = self._unescaped_token.sub(lambda found: self._aliases[found[0]], text).replace(ESCAPE_MARK, "")
        try:
            text.encode()
        except UnicodeEncodeError:
            raise RequestError("the messages hold a lone surrogate, which is not text") from None
        ids: list[int] = []
        for token_id in self._alias_tokenizer.encode_batch_fast([text])[0].ids:  # the batch call lets other threads run
            ids += self._real_ids.get(token_id) or (token_id,)
        return ids


def _is_control(token: tokenizers.AddedToken, markers: Collection[str]) -> bool:
    text: str = token.content
    if not text.strip():
        return False
    if token.special or text in markers:
        return True
    return any(bracket in text for bracket in BRACKETS) and not HTML.fullmatch(text)


def _renamed(token: tokenizers.AddedToken, name: str) -> tokenizers.AddedToken:
    flags = {flag: getattr(token, flag) for flag in ("single_word", "lstrip", "rstrip", "normalized")}
    return tokenizers.AddedToken(name, **flags)


def _any_of(words: Iterable[str], guard: str = "") -> str:
    """A pattern for the longest of `words`, each followed by `guard`. Grouping keeps thousands of them quick."""
    branches = []
    for head, group in groupby(sorted(words, reverse=True), key=lambda word: word[:3]):
        tails = "|".join(re.escape(word[3:]) for word in group)
        branches.append(f"{re.escape(head)}(?:{tails})")
    return f"(?:{'|'.join(branches)}){guard}" if branches else "(?!)"
