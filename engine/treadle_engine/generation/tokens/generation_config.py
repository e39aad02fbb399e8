"""The tokens that a checkpoint's configs rule out, or end an answer with. Sampling options are the SDK's to apply."""

import logging
from typing import Any, NamedTuple

from treadle_engine.tiktoken_files import end_tokens
from treadle_engine.tokenizer import Tokenizer
from treadle_engine.weights.checkpoint import Checkpoint
from treadle_types.errors import ModelError
from treadle_types.options import CHECKPOINT_OPTIONS

# Settings that change what transformers writes, each with the value that turns it off. Using one gets a warning, unless
# it is a sampling option and stands in generation_config.json, from where the SDK applies it.
_OTHER_SETTINGS: dict[str, object] = {
    "no_repeat_ngram_size": 0,
    "typical_p": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "top_h": None,
    "min_length": 0,
    "min_new_tokens": 0,
    "num_beams": 1,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "sequence_bias": None,
    "stop_strings": None,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "exponential_decay_length_penalty": None,
}

log = logging.getLogger("treadle")


class SuppressedTokens(NamedTuple):
    """The tokens that a checkpoint bans in every answer."""

    sequences: tuple[tuple[int, ...], ...] = ()  # the last token of each is banned after the others
    at_start: tuple[int, ...] = ()  # banned as an answer's first token


def suppressed_tokens(checkpoint: Checkpoint, vocab_size: int, is_encoder_decoder: bool = False) -> SuppressedTokens:
    """As in transformers, config.json stands in for a generation config that is missing."""
    own_file = checkpoint.json("generation_config.json")
    config, applied = (own_file, CHECKPOINT_OPTIONS) if own_file else (checkpoint.config, ())
    if is_encoder_decoder:  # its decoder starts with that token
        config = {**config, "forced_bos_token_id": None}
    used = [name for name, off in _OTHER_SETTINGS.items() if config.get(name) not in (None, off, [])]
    if unused := [name for name in used if name not in applied]:
        log.warning("%s of the generation config of %s will not be applied", ", ".join(unused), checkpoint.name)

    def listed(name: str, value: Any, kind: type) -> list[Any]:
        if value is not None and (not isinstance(value, list) or any(type(element) is not kind for element in value)):
            raise ModelError(f"{name} in the generation config of {checkpoint.name} must list token ids")
        return value or []

    always, first = (listed(name, config.get(name), int) for name in ("suppress_tokens", "begin_suppress_tokens"))
    words = [listed("bad_words_ids", word, int) for word in listed("bad_words_ids", config.get("bad_words_ids"), list)]
    ends = config.get("eos_token_id")
    # transformers lets no bad word keep an answer from ending.
    words = [word for word in words if word not in ([end] for end in (ends if isinstance(ends, list) else [ends]))]
    sequences = [*((token,) for token in always), *map(tuple, words)]
    known = range(vocab_size)
    return SuppressedTokens(
        tuple(ids for ids in sequences if ids and ids[-1] in known), tuple(token for token in first if token in known)
    )


def find_eos_ids(checkpoint: Checkpoint, tokenizer: Tokenizer | None, vocab_size: int) -> tuple[int, ...]:
    """Return every end-of-sequence id in the checkpoint's files. They often disagree, and all are valid."""
    found: list[object] = []
    config = checkpoint.config
    for source in (checkpoint.json("generation_config.json"), config, config.get("text_config") or {}):
        named = source.get("eos_token_id")
        found += named if isinstance(named, list) else [named]
    if tokenizer is not None:
        found += map(tokenizer.raw.token_to_id, end_tokens(checkpoint))
        for file in ("tokenizer_config.json", "special_tokens_map.json"):
            named = checkpoint.json(file).get("eos_token")
            text = named.get("content") if isinstance(named, dict) else named
            if isinstance(text, str):
                found.append(tokenizer.raw.token_to_id(text))
                break
    return tuple(dict.fromkeys(token for token in found if isinstance(token, int) and 0 <= token < vocab_size))
