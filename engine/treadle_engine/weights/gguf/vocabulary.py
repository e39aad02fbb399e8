"""A tokenizer from a GGUF header, which holds the tokens but only names the way that text is split."""

import json
import re
from collections.abc import Mapping
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from treadle_types.errors import ModelError

_ENDINGS = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _UPPER, _LOWER = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_WORDS = rf"{_ENDINGS}|{_LEAD}\p{{L}}+"


def _cased_words(ending: str) -> str:
    return f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"


def _pattern(words: str, digits: int, after_marks: str = "") -> str:
    return rf"{words}|\p{{N}}{{1,{digits}}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n{after_marks}]*|\s*[\r\n]+|\s+(?!\S)|\s+"


PATTERNS = {
    **dict.fromkeys(("llama-bpe", "llama3", "llama-v3", "smaug-bpe", "dbrx"), _pattern(_WORDS, 3)),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), _pattern(_WORDS, 1)),
    "tekken": _pattern(_cased_words(""), 1, "/"),
    "gpt-4o": _pattern(_cased_words(f"{_ENDINGS}?"), 3, "/"),
}
AS_GPT2 = ("gpt-2", "refact", "smollm")  # the last sets each digit apart first
WHOLE_WORDS_FIRST = ("llama-bpe", "llama3", "llama-v3", "smaug-bpe", "tekken")
UNKNOWN, CONTROL, USER_DEFINED = 2, 3, 4
# Converters often record only one of the tokens that end a turn.
TURN_ENDS = ("<end_of_turn>", "<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>")
# Phi-3's other added tokens take the whitespace after them, which GGUF does not record.
PHI3_PLAIN = ("<unk>", "<s>", "<|endoftext|>")
SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


def tokenizer_files(fields: Mapping[str, Any]) -> dict[str, Any]:
    """The contents of the tokenizer's JSON files, by file name."""
    own = {name.removeprefix("tokenizer.ggml."): value for name, value in fields.items()}
    if "tokens" not in own:
        return {}
    tokens, model = own["tokens"], own.get("model")
    if model not in ("gpt2", "llama"):
        raise ModelError(f"GGUF files with a {model!r:.40} tokenizer are not supported")
    ids = {token: number for number, token in enumerate(tokens)}
    try:
        tokenizer = _byte_level(ids, own) if model == "gpt2" else _sentencepiece(ids, own)
    except ModelError:
        raise
    except Exception as error:  # `tokenizers` raises plain Exception
        raise ValueError(error) from error
    added = ((token, kind) for token, kind in zip(tokens, own.get("token_type", ()), strict=False) if token)
    is_phi3 = model == "llama" and fields.get("general.architecture") == "phi3"
    tokenizer.add_tokens(
        [
            AddedToken(
                token, special=kind != USER_DEFINED, normalized=False, rstrip=is_phi3 and token not in PHI3_PLAIN
            )
            for token, kind in added
            if kind in (UNKNOWN, CONTROL, USER_DEFINED)
        ]
    )
    roles = {"bos": "bos", "eos": "eos", "unknown": "unk", "padding": "pad"}
    settings = {f"{ours}_token": tokens[own[key]] for role, ours in roles.items() if (key := f"{role}_token_id") in own}
    adds = {"bos": model == "llama" or own.get("pre") in ("llama-bpe", "llama3", "llama-v3", "tekken"), "eos": False}
    around = [
        role for role, usual in adds.items() if f"{role}_token" in settings and own.get(f"add_{role}_token", usual)
    ]
    if around:
        tokenizer.post_processor = processors.TemplateProcessing(
            [part for part in ("bos", "$A", "eos") if part in ("$A", *around)],
            special_tokens=[(role, own[f"{role}_token_id"]) for role in around],
        )
    if templates := _chat_templates(fields):
        settings["chat_template"] = templates
    ends = [own.get(f"{role}_token_id") for role in ("eos", "eot", "eom")] + [ids.get(token) for token in TURN_ENDS]
    generation = {ours: fields[key] for name, ours in SAMPLING.items() if (key := f"general.sampling.{name}") in fields}
    if generation:
        generation["do_sample"] = True
    generation["eos_token_id"] = [end for end in dict.fromkeys(ends) if end is not None]
    return {
        "tokenizer.json": json.loads(tokenizer.to_str()),
        "tokenizer_config.json": settings,
        "generation_config.json": generation,
    }


def _chat_templates(fields: Mapping[str, Any]) -> list[dict[str, str]]:
    """The default template and the named ones, such as `tool_use`, as tokenizer_config.json lists them."""
    keys = (re.fullmatch(r"tokenizer\.chat_template(?:\.(\w+))?", key) for key in fields)
    return [{"name": key[1] or "default", "template": fields[key[0]]} for key in keys if key and fields[key[0]]]


def _byte_level(ids: dict[str, int], own: Mapping[str, Any]) -> Any:
    split = own.get("pre")
    if split not in (*PATTERNS, *AS_GPT2):
        raise ModelError(f"the GGUF pre-tokenizer {split!r:.40} is not supported")
    merges = [tuple(merge.split(" ", 1)) for merge in own["merges"]]
    tokenizer = Tokenizer(models.BPE(ids, merges, ignore_merges=split in WHOLE_WORDS_FIRST))
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=split not in PATTERNS)
    stages: list[pre_tokenizers.PreTokenizer] = [as_bytes]
    if split in PATTERNS:
        stages.insert(0, pre_tokenizers.Split(Regex(PATTERNS[split]), "isolated"))
    elif split == "smollm":
        stages.insert(0, pre_tokenizers.Digits(individual_digits=True))
    if "qwen" in str(split):
        tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence(stages), decoders.ByteLevel()
    return tokenizer


def _sentencepiece(ids: dict[str, int], own: Mapping[str, Any]) -> Any:
    """SentencePiece joins whichever neighbours make the token with the best score, and of equals the leftmost."""
    scores = own.get("scores", ())
    if len(set(scores)) < 2:  # converted from a tokenizer.json, which has none; its tokens are in the merges' order
        scores = range(0, -len(own["tokens"]), -1)
    cuts = ((token[:at], token[at:]) for token in ids for at in range(1, min(len(token), 256)))
    merges = [(left, right) for left, right in cuts if left in ids and right in ids]
    # Runs of spaces have equal scores. With the longer left part first, a run grows from its start.
    merges.sort(key=lambda pair: (-scores[ids[pair[0] + pair[1]]], -len(pair[0]), -len(pair[1])))
    unknown = own["tokens"][own.get("unknown_token_id", 0)]
    tokenizer = Tokenizer(models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    spaced = own.get("add_space_prefix", True)
    # As in llama.cpp, the prefix goes before each stretch between added tokens, even one that starts with a space.
    prefix = [normalizers.Prepend("▁")] if spaced else []
    tokenizer.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", "▁")])
    stages = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*stages, decoders.Strip(" ", 1, 0)] if spaced else stages)
    return tokenizer
