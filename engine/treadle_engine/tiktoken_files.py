"""Reads tiktoken's vocabularies, as Grok-2, Kimi and Phi-3-small ship them, into a `tokenizers` tokenizer.

No file is a whole tokenizer: the split pattern, and some special tokens, are in the code that comes with it. They are
stated here, so that none of that code runs.
"""

from __future__ import annotations

import json
import logging
import re
from base64 import b64decode
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers

from treadle_engine.weights.gguf.vocabulary import PATTERNS

if TYPE_CHECKING:
    from treadle_engine.weights.checkpoint import Checkpoint

GROK_FILE, KIMI_FILE, PHI_FILE = "tokenizer.tok.json", "tiktoken.model", "cl100k_base.tiktoken"
MAX_TOKEN_BYTES = 4096  # finding a token's merges takes time by the square of its length
MAX_UNUSED_IDS = 65536
END_TOKENS = ("<|eos|>", "<|separator|>", "[EOS]", "[EOT]", "<|im_kimia_text_eos|>")

# Byte-level vocabularies spell printable bytes as themselves and the others, in order, from U+0100 up.
_LETTER_OF_BYTE = {byte: 0x100 + rank for rank, byte in enumerate([*range(0x21), *range(0x7F, 0xA1), 0xAD])}
_UTF8_BYTES = (*range(0xC0), *range(0xC2, 0xF5))
_ATOM = re.compile(r"(\\[pPx]\{\w+\}|\\.|\[\^?(?:\\.|\[(?:\\.|[^\]\\])*\]|[^\]\\])*\]|.)(\{[\d,]+\}\+)?", re.DOTALL)

log = logging.getLogger("treadle")


class TokenizerCode(NamedTuple):
    """What the Python module beside a file of ranks adds to it."""

    pattern: str
    special_ids: int  # how many follow the file's tokens
    names: dict[int, str]  # by place among those; tokenizer_config.json may give others


_KIMI_AUDIO_NAMES = {
    0: "[BOS]",
    1: "[EOS]",
    2: "<|im_msg_end|>",
    3: "<|im_user_msg_start|>",
    4: "<|im_assistant_msg_start|>",
    9: "[EOT]",
    18: "<|im_media_begin|>",
    20: "<|im_media_end|>",
    23: "<|im_kimia_text_blank|>",
    24: "<|im_kimia_text_eos|>",
    27: "<|im_kimia_user_msg_start|>",
    28: "<|im_kimia_assistant_msg_start|>",
    32: "<|im_kimia_speech_ct_id|>",
    33: "<|im_kimia_speech_ctd_id|>",
}
_RESERVED = [place for place in range(421) if place not in _KIMI_AUDIO_NAMES]
_KIMI_AUDIO_NAMES |= {place: f"<|reserved_token_{number}|>" for number, place in enumerate(_RESERVED)}
(_SINGLE_DIGITS,), (_HAN_APART,) = PATTERNS["qwen2"], PATTERNS["kimi-k2"]
KIMI_MODULES = {
    "tokenization_kimia": TokenizerCode(_SINGLE_DIGITS, 421, _KIMI_AUDIO_NAMES),  # Kimi-Audio
    "tokenization_kimi": TokenizerCode(_HAN_APART, 256, {}),  # Kimi K2
    "tokenization_moonshot": TokenizerCode(_HAN_APART, 256, {}),  # Moonlight, Kimi-VL
}
_PHI_NAMES = [
    *("dummy_id_2", "endoftext", "fim_prefix", "fim_middle", "fim_suffix", "system", "user", "assistant"),
    *("dummy_id_0", "dummy_id_1", "end", *(f"dummy_id_{number}" for number in range(3, 12))),
    *("endofprompt", *(f"dummy_id_{number}" for number in range(12, 87))),
]
_PHI_CODE = TokenizerCode(PATTERNS["llama3"][0], 96, {place: f"<|{name}|>" for place, name in enumerate(_PHI_NAMES)})
MODULES = {KIMI_FILE: KIMI_MODULES, PHI_FILE: {"tokenization_phi3_small": _PHI_CODE}}


def read_tiktoken(checkpoint: Checkpoint) -> Tokenizer | None:
    """The tokenizer, or None if the checkpoint has a tokenizer.json, no such file, or code that is not known here.

    Raises `ValueError` for a malformed file.
    """
    file = _tiktoken_file(checkpoint)
    try:
        return _grok(checkpoint.json(file)) if file == GROK_FILE else _ranked(checkpoint, file) if file else None
    except KeyError as error:
        raise ValueError(f"{file}: an entry lacks {error}") from error
    except (TypeError, AttributeError) as error:
        raise ValueError(f"{file}: an entry has a value of the wrong type: {error}") from error
    except ValueError as error:
        raise ValueError(f"{file}: {error}") from error


def end_tokens(checkpoint: Checkpoint) -> tuple[str, ...]:
    """The tokens that end an answer, where the vocabulary has them. Only these tokenizers' code names them."""
    return END_TOKENS if _tiktoken_file(checkpoint) else ()


def _tiktoken_file(checkpoint: Checkpoint) -> str | None:
    found = (name for name in ("tokenizer.json", GROK_FILE, *MODULES) if (checkpoint.folder / name).is_file())
    return None if (first := next(found, None)) == "tokenizer.json" else first


def _grok(content: dict[str, Any]) -> Tokenizer:
    if "pat_str" not in content and content.get("word_split") != "V1":
        raise ValueError(f"word_split must be 'V1', not {content.get('word_split')!r:.40}")
    regular, special = (
        [(bytes(iter(entry["bytes"])), entry["token"]) for entry in content[key]]
        for key in ("regular_tokens", "special_tokens")
    )
    if content.get("vocab_size") not in (None, count := len(regular) + len(special)):
        raise ValueError(f"vocab_size is {content['vocab_size']!r:.40}, and it has {count} tokens")
    added = [(_added(text.decode()), number) for text, number in special]
    return _build(regular, added, _for_oniguruma(content["pat_str"]) if "pat_str" in content else _SINGLE_DIGITS)


def _ranked(checkpoint: Checkpoint, file: str) -> Tokenizer | None:
    config = checkpoint.json("tokenizer_config.json")
    if file == KIMI_FILE and not config.get("auto_map"):
        log.warning("%s does not name its tokenizer's code, so text is split as for Kimi-Audio", checkpoint.name)
        code = TokenizerCode(_SINGLE_DIGITS, 0, {})
    elif known := MODULES[file].keys() & re.findall(r"(\w+)\.\w+\"", json.dumps(config.get("auto_map"))):
        code = MODULES[file][min(known)]
    else:
        return None
    regular = list(_ranks((checkpoint.folder / file).read_bytes()))
    added = {
        int(number): _added(entry["content"], entry.get("special", True))
        for number, entry in (config.get("added_tokens_decoder") or {}).items()
    }
    listed = {token.content for token in added.values()}
    for place in range(code.special_ids):
        if (number := len(regular) + place) not in added:
            name = code.names.get(place)
            added[number] = _added(name) if name and name not in listed else _reserved(number)
    return _build(regular, [(token, number) for number, token in added.items()], code.pattern)


def _ranks(data: bytes) -> Iterator[tuple[bytes, int]]:
    for number, line in enumerate(data.decode(json.detect_encoding(data)).splitlines(), 1):
        if fields := line.split():
            try:
                token, rank = fields
                yield b64decode(token, validate=True), int(rank)
            except ValueError:
                raise ValueError(f"line {number} is not a token in base64 and its rank: {line!r:.60}") from None


def _added(text: str, special: bool = True) -> AddedToken:
    return AddedToken(text, special=special, normalized=False)


def _reserved(number: int) -> AddedToken:
    return _added(f"<|reserved_token_{number}|>")


def _build(regular: list[tuple[bytes, int]], added: list[tuple[AddedToken, int]], pattern: str) -> Tokenizer:
    """A token's id is also its rank: tiktoken joins the neighbours that make the token with the lowest.

    Listing every way to cut a token in two as a merge is exact, since only one of them ever comes about in a text.
    """
    if not all(0 < len(token) <= MAX_TOKEN_BYTES for token, _ in regular):
        raise ValueError(f"a token must have from 1 to {MAX_TOKEN_BYTES} bytes")
    if missing := set(_UTF8_BYTES) - {token[0] for token, _ in regular if len(token) == 1}:
        raise ValueError(f"no token is the byte 0x{min(missing):02X}, so some text could not be written")
    # An added token keeps its id only if the model knows it, and the model takes its size for the next free id.
    added = added + [(_reserved(number), number) for number in _unused_ids(number for _, number in regular + added)]
    words = {
        token.decode("latin-1").translate(_LETTER_OF_BYTE): rank
        for token, rank in sorted(regular, key=lambda entry: entry[1])
    }
    vocabulary = words | {token.content: number for token, number in added}
    if len(vocabulary) < len(regular) + len(added):
        raise ValueError("two tokens have the same text")
    merges = [
        (left, right)
        for word in words
        for cut in range(1, len(word))
        if (left := word[:cut]) in words and (right := word[cut:]) in words
    ]
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=True))
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), "isolated"), as_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_tokens([token for token, _ in added])
    return tokenizer


def _unused_ids(ids: Iterable[int]) -> list[int]:
    """The ids below the largest that no token has."""
    numbers, used = list(ids), set()
    for number in numbers:
        if type(number) is not int or not 0 <= number < len(numbers) + MAX_UNUSED_IDS:
            raise ValueError(f"{number!r:.40} is not an id for one of {len(numbers)} tokens")
        if number in used:
            raise ValueError(f"two tokens have the id {number}")
        used.add(number)
    return [number for number in range(max(used)) if number not in used]


def _for_oniguruma(pattern: str) -> str:
    """Rewrites what `tokenizers`' regex library reads otherwise than tiktoken's: anchors, and possessive counts."""

    def rewrite(found: re.Match[str]) -> str:
        atom, count = found.groups()
        if count and atom == ")":
            raise ValueError(f"pat_str has the possessive count {count} on a group, which is not supported")
        return f"(?>{atom}{count[:-1]})" if count else {"^": r"\A", "$": r"\z"}.get(atom, atom)

    return _ATOM.sub(rewrite, pattern)
