"""Text to token ids and back, on the `tokenizers` package alone."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import tokenizers

from treadle_engine.tiktoken_files import read_tiktoken
from treadle_types.errors import ModelError, RequestError

if TYPE_CHECKING:
    from treadle_engine.weights.checkpoint import Checkpoint

_VOCABULARY_FILES = ("vocab.json", "vocab.txt", "tekken.json", "*.model")
_RAW_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")

# Byte-level vocabularies spell printable bytes as themselves and the others, in order, from U+0100 up.
_UNPRINTABLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_BYTE_OF_LETTER = {0x100 + rank: byte for rank, byte in enumerate(_UNPRINTABLE)}


class Tokenizer:
    """A checkpoint's tokenizer. `raw` is shared between threads, so its settings must be left alone."""

    def __init__(self, raw: tokenizers.Tokenizer) -> None:
        raw.no_truncation()
        raw.no_padding()
        if isinstance(raw.model, tokenizers.models.BPE | tokenizers.models.Unigram):
            raw.model._resize_cache(0)  # or each of a server's threads would keep megabytes of users' words
        self.raw = raw
        added = raw.get_added_tokens_decoder()
        self.added: dict[str, int] = {token.content: token_id for token_id, token in added.items()}
        self.special_ids = frozenset[int](token_id for token_id, token in added.items() if token.special)
        stages = _decoder_stages(json.loads(raw.decoder.__getstate__())) if raw.decoder else set()
        self._byte_level = "ByteLevel" in stages
        self._byte_fallback = "ByteFallback" in stages
        self._bytes: dict[int, bytes] = {
            token_id: token.content.encode() for token_id, token in added.items() if token.special or self._byte_level
        }

    @classmethod
    def load(cls, checkpoint: Checkpoint, trust_remote_code: bool = False) -> Tokenizer | None:
        """Load a checkpoint's tokenizer. Returns None if it has no tokenizer files."""
        folder = checkpoint.folder
        try:
            if converted := read_tiktoken(checkpoint):
                return cls(converted)
            config = checkpoint.json("tokenizer_config.json")
            has_code, raw = bool(config.get("auto_map")), None
            if has_code and trust_remote_code is True:
                raw = _through_transformers(checkpoint, trusted=True)
            if raw is None and (folder / "tokenizer.json").is_file():
                raw = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
                _add_configured_tokens(raw, config)
            elif has_code and trust_remote_code is not True:
                raise ValueError("it has code of its own; allow that with trust_remote_code=True")
            elif not has_code:
                if not any(any(folder.glob(pattern)) for pattern in _VOCABULARY_FILES):
                    return None
                raw = _through_transformers(checkpoint, trusted=False)
            if raw is None:
                raise ValueError("it is written in Python alone, and Treadle needs one that `tokenizers` can run")
        except Exception as error:  # `tokenizers` raises plain Exception
            cause = " ".join(str(error).split())
            raise ModelError(f"cannot read the tokenizer of {checkpoint.name}: {cause}") from error
        return cls(raw)

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        """The ids of `text`, in which the text of a special token becomes that token."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise RequestError(f"the text has a lone surrogate at character {error.start}") from None
        ids: list[int] = self.raw.encode(text, add_special_tokens=add_special_tokens).ids
        return ids

    def decode(self, ids: Iterable[int], skip_special_tokens: bool = False) -> str:
        """The text of `ids`, read from its start. Bytes that make no character become U+FFFD."""
        kept = [token for token in ids if not (skip_special_tokens and token in self.special_ids)]
        pieces = [*map(self.opening_bytes, kept[:1]), *map(self.token_bytes, kept[1:])]
        return b"".join(pieces).decode(errors="replace")

    def token_bytes(self, token: int) -> bytes:
        """What a token adds in the middle of a text. Empty for the ids that only pad a model's vocabulary."""
        known = self._bytes.get(token)
        if known is None:
            known = self._bytes[token] = self._decode_token(token)
        return known

    def spell(self, token: int, data: bytes) -> None:
        """Give text to an id that only pads the model's vocabulary, so that a grammar can use it."""
        self._bytes[token] = data

    def opening_bytes(self, token: int) -> bytes:
        """What a token adds at the start of a text, where SentencePiece drops the space that opens a word."""
        data = self.token_bytes(token)
        if data.startswith(b" ") and not self._byte_level:
            text: str = self.raw.decode([token], skip_special_tokens=False)
            return text.encode()
        return data

    def _decode_token(self, token: int) -> bytes:
        piece: str | None = self.raw.id_to_token(token)
        if piece is None:
            return b""
        if self._byte_level:
            try:
                return piece.translate(_BYTE_OF_LETTER).encode("latin-1")
            except UnicodeEncodeError:
                return piece.encode()
        if self._byte_fallback and (raw_byte := _RAW_BYTE.fullmatch(piece)):
            return bytes.fromhex(raw_byte[1])
        if self.raw.decoder is None:
            return f" {piece}".encode()
        # Decoders treat the first token specially, so put another before it.
        after_another: str = self.raw.decoder.decode(["a", piece])
        return after_another[1:].encode()


def _through_transformers(checkpoint: Checkpoint, trusted: bool) -> tokenizers.Tokenizer | None:
    from transformers import AutoTokenizer

    # By name, transformers fetches a hub model's code too. Its folder is named after the commit.
    by_name = checkpoint.on_hub and trusted
    where, revision = (checkpoint.name, checkpoint.folder.name) if by_name else (checkpoint.folder, None)
    # With mistral-common installed, transformers would wrap that library, which has no backend tokenizer.
    loaded = AutoTokenizer.from_pretrained(where, revision=revision, trust_remote_code=trusted, mistral_format=False)
    return getattr(loaded, "backend_tokenizer", None)


def _decoder_stages(decoder: dict[str, Any]) -> set[str]:
    return {decoder["type"]}.union(*map(_decoder_stages, decoder.get("decoders", ())))


def _add_configured_tokens(raw: tokenizers.Tokenizer, config: dict[str, Any]) -> None:
    """Some checkpoints list an added token only in tokenizer_config.json, whether or not the vocabulary has it."""
    listed, added = config.get("added_tokens_decoder") or {}, raw.get_added_tokens_decoder()
    for key in sorted(listed, key=int):
        if int(key) not in added and raw.id_to_token(int(key)) in (None, listed[key]["content"]):
            raw.add_tokens([tokenizers.AddedToken(**listed[key])])
