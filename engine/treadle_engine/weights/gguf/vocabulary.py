"""A tokenizer from a GGUF header, which holds the tokens but only names the way that text is split."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from treadle_engine.weights.gguf.architectures.t5 import t5_vocabulary
from treadle_types.errors import ModelError

_ENDINGS = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _UPPER, _LOWER = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_WORDS = rf"{_ENDINGS}|{_LEAD}\p{{L}}+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"


def _cased_words(ending: str, upper: str = _UPPER, lower: str = _LOWER) -> str:
    return f"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"


def _pattern(words: str, digits: int, after_marks: str = "", letters: str = r"\p{L}") -> str:
    return rf"{words}|\p{{N}}{{1,{digits}}}| ?[^\s{letters}\p{{N}}]+[\r\n{after_marks}]*|{_SPACES}"


_KIMI_WORDS = _cased_words(f"{_ENDINGS}?", *(rf"[{case}&&[^\p{{Han}}]]" for case in (_UPPER, _LOWER)))
# The cased letters that DeepSeek's first tokenizer does not count as such.
_UNLISTED = r"\x{560}-\x{588}\x{10c7}-\x{10ff}\x{1c80}-\x{1c8a}\x{2d00}-\x{2d2d}\x{a790}-\x{ab68}"
_UNLISTED += r"\x{10570}-\x{105bc}\x{16e40}-\x{1df2a}"
# Each pattern splits the pieces that those before it left.
PATTERNS: dict[str, Sequence[str]] = {
    **{
        name: [_pattern(_WORDS, 3)] for name in ("llama-bpe", "llama3", "llama-v3", "smaug-bpe", "dbrx", "glm4", "lfm2")
    },
    **{name: [_pattern(_WORDS, 1)] for name in ("qwen2", "deepseek-r1-qwen")},
    **{name: [_pattern(_cased_words(""), 1, "/")] for name in ("tekken", "pixtral")},
    "qwen35": [_pattern(rf"{_ENDINGS}|{_LEAD}[\p{{L}}\p{{M}}]+", 1, letters=r"\p{L}\p{M}")],
    "gpt-4o": [_pattern(_cased_words(f"{_ENDINGS}?"), 3, "/")],
    "kimi-k2": [_pattern(rf"\p{{Han}}+|{_KIMI_WORDS}", 3)],
    "bloom": [r" ?[^(\s|.,!?\x{2026}\x{3002}\x{ff0c}\x{3001}\x{964}\x{6d4}\x{60c})]+"],
    "deepseek-v3": [
        r"\p{N}{1,3}",
        r"[\x{4e00}-\x{9fa5}\x{3040}-\x{30ff}]+",
        r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES,
    ],
    "deepseek-coder": [r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", r"[\x{800}-\x{9fa5}\x{ac00}-\x{d7ff}]+", r"\p{N}"],
    "deepseek-llm": [
        r"[\r\n]",
        rf"\s?[\p{{Lu}}\p{{Ll}}\p{{Lt}}&&[^{_UNLISTED}]]+",
        r"\s?[!-/:-~\x{ff01}-\x{ff0f}\x{ff1a}-\x{ff5e}\x{2018}-\x{201f}\x{3000}-\x{3002}]+",
        r"\s+$",
        r"[\x{800}-\x{9fa5}\x{ac00}-\x{d7ff}]+",
        r"\p{N}",
    ],
}
# These set each digit apart first. llama.cpp does so for "refact" too, but Granite 3's tokenizers do not.
DIGITS_FIRST = ("smollm", "starcoder")
AS_GPT2 = ("gpt-2", "refact", "olmo", "mpt", "granite-docling", "modern-bert", "roberta-bpe", *DIGITS_FIRST)
STARTS_WITH_BOS = ("llama-bpe", "llama3", "llama-v3", "lfm2", "tekken", "pixtral")  # unless the file says otherwise
WHOLE_WORDS_FIRST = (*STARTS_WITH_BOS, "smaug-bpe", "glm4", "kimi-k2")
UNKNOWN, CONTROL, USER_DEFINED = 2, 3, 4
# Converters often record only one of the tokens that end a turn.
TURN_ENDS = (
    "<end_of_turn>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|im_end|>",
    "<|end|>",
    "<eos>",
    "<turn|>",
    "<|tool_response>",
)
HARMONY_ENDS = ("<|return|>", "<|call|>")  # gpt-oss's turn goes on after its <|end|>
# Phi-3's other added tokens take the whitespace after them, which GGUF does not record.
PHI3_PLAIN = ("<unk>", "<s>", "<|endoftext|>")
PLACEHOLDERS = ("<image>", "<unk>", "<pad>", "<|image_pad|>", "<|reserved_special_token_0|>", "<|endoftext|>")
SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


def tokenizer_files(fields: Mapping[str, Any]) -> dict[str, Any]:
    """The contents of the tokenizer's JSON files, by file name."""
    vocab = {name.removeprefix("tokenizer.ggml."): value for name, value in fields.items()}
    if "tokens" not in vocab:
        return {}
    check_tokenizer(fields)
    if fields.get("general.architecture") in ("t5", "t5encoder"):
        vocab = t5_vocabulary(vocab)
    tokens, model = vocab["tokens"], vocab["model"]
    ids = {token: number for number, token in enumerate(tokens)}
    try:
        tokenizer = BUILDERS[model](ids, vocab)
    except Exception as error:  # `tokenizers` raises plain Exception
        raise ValueError(error) from error
    added = ((token, kind) for token, kind in zip(tokens, vocab.get("token_type", ()), strict=False) if token)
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
    settings = {
        f"{ours}_token": tokens[vocab[key]] for role, ours in roles.items() if (key := f"{role}_token_id") in vocab
    }
    adds = {"bos": model != "gpt2" or vocab.get("pre") in STARTS_WITH_BOS, "eos": False}
    around = [
        role
        for role, default in adds.items()
        if f"{role}_token" in settings and vocab.get(f"add_{role}_token", default)
    ]
    if fields.get("general.architecture") in ("bert", "modern-bert"):
        tokenizer.post_processor = _encoder_template(vocab)
    elif around:
        tokenizer.post_processor = processors.TemplateProcessing(
            [part for part in ("bos", "$A", "eos") if part in ("$A", *around)],
            special_tokens=[
                {"id": role, "ids": [vocab[f"{role}_token_id"]], "tokens": [settings[f"{role}_token"]]}
                for role in around
            ],
        )
    if templates := _chat_templates(fields):
        settings["chat_template"] = templates
    return {
        "tokenizer.json": json.loads(tokenizer.to_str()),
        "tokenizer_config.json": settings,
        "generation_config.json": _generation_config(fields, vocab, ids),
    }


def _generation_config(fields: Mapping[str, Any], vocab: Mapping[str, Any], ids: Mapping[str, int]) -> dict[str, Any]:
    known_ends = HARMONY_ENDS if ids.keys() >= set(HARMONY_ENDS) else TURN_ENDS
    ends = [vocab.get(f"{role}_token_id") for role in ("eos", "eot", "eom")] + [ids.get(token) for token in known_ends]
    generation = {ours: fields[key] for name, ours in SAMPLING.items() if (key := f"general.sampling.{name}") in fields}
    if generation:
        generation["do_sample"] = True
    if "suppress_tokens" in vocab:
        generation["suppress_tokens"] = vocab["suppress_tokens"]
    generation["eos_token_id"] = [end for end in dict.fromkeys(ends) if end is not None]
    return generation


def placeholder_token(fields: Mapping[str, Any]) -> str | None:
    """A special token that can hold a picture's places in a prompt. LLaVA's first vocabularies have no <image>."""
    typed = zip(fields.get("tokenizer.ggml.tokens", ()), fields.get("tokenizer.ggml.token_type", ()), strict=False)
    special = {token for token, kind in typed if kind in (UNKNOWN, CONTROL)}
    return next((token for token in PLACEHOLDERS if token in special), None)


def check_tokenizer(fields: Mapping[str, Any]) -> None:
    """Raises `ModelError` if the header names a kind of tokenizer that cannot be built."""
    vocab = {name.removeprefix("tokenizer.ggml."): value for name, value in fields.items()}
    if "tokens" in vocab and vocab.get("model") not in BUILDERS:
        problem = f"GGUF files with a {vocab.get('model')!r:.40} tokenizer are not supported"
    elif vocab.get("model") == "gpt2" and vocab.get("pre") not in (*PATTERNS, *AS_GPT2):
        problem = f"the GGUF pre-tokenizer {vocab.get('pre')!r:.40} is not supported"
    else:
        return
    raise ModelError(f"{problem}; use the safetensors checkpoint")


def _encoder_template(vocab: Mapping[str, Any]) -> Any:
    """The tokens around a text or a pair. RoBERTa's kind has two separators between a pair's texts."""
    first = vocab.get("cls_token_id", vocab.get("bos_token_id", 101))  # llama.cpp's defaults are BERT's ids
    last = vocab.get("seperator_token_id", vocab.get("eos_token_id", 102))
    is_roberta = vocab["tokens"][first] == "<s>"
    pair = "first $A last last $B last" if is_roberta else "first $A last $B:1 last:1"
    return processors.TemplateProcessing("first $A last", pair, [("first", first), ("last", last)])


def _chat_templates(fields: Mapping[str, Any]) -> list[dict[str, str]]:
    """The default template and the named ones, such as `tool_use`, as tokenizer_config.json lists them."""
    keys = (re.fullmatch(r"tokenizer\.chat_template(?:\.(\w+))?", key) for key in fields)
    return [{"name": key[1] or "default", "template": fields[key[0]]} for key in keys if key and fields[key[0]]]


def _byte_level(ids: dict[str, int], vocab: Mapping[str, Any]) -> Any:
    split = vocab.get("pre")
    tokenizer = Tokenizer(models.BPE(ids, _listed_merges(vocab), ignore_merges=split in WHOLE_WORDS_FIRST))
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=split not in PATTERNS)
    splits = (pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in PATTERNS.get(str(split), ()))
    stages: list[pre_tokenizers.PreTokenizer] = [*splits, as_bytes]
    if split in DIGITS_FIRST:
        stages.insert(0, pre_tokenizers.Digits(individual_digits=True))
    if vocab.get("normalizer.nfc", "qwen" in str(split) or split in ("olmo", "mpt", "modern-bert")):
        tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence(stages), decoders.ByteLevel()
    return tokenizer


def _listed_merges(vocab: Mapping[str, Any]) -> list[tuple[str, str]]:
    return [(left, right) for left, right in (merge.split(" ", 1) for merge in vocab["merges"])]


def _scored_merges(ids: dict[str, int], vocab: Mapping[str, Any]) -> list[tuple[str, str]]:
    """SentencePiece joins whichever neighbours make the token with the best score, and of equals the leftmost."""
    scores = vocab.get("scores", ())
    if len(set(scores)) < 2:  # converted from a tokenizer.json, which has none; its tokens are in the merges' order
        scores = range(0, -len(vocab["tokens"]), -1)
    cuts = ((token[:cut], token[cut:]) for token in ids for cut in range(1, min(len(token), 256)))
    merges = [(left, right) for left, right in cuts if left in ids and right in ids]
    # Runs of spaces have equal scores. With the longer left part first, a run grows from its start.
    return sorted(merges, key=lambda pair: (-scores[ids[pair[0] + pair[1]]], -len(pair[0]), -len(pair[1])))


def _sentencepiece(ids: dict[str, int], vocab: Mapping[str, Any]) -> Any:
    merges = _listed_merges(vocab) if vocab["model"] == "gemma4" else _scored_merges(ids, vocab)
    unknown = vocab["tokens"][vocab.get("unknown_token_id", 0)]
    tokenizer = Tokenizer(models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    spaced = vocab.get("add_space_prefix", vocab["model"] == "llama")
    # As in llama.cpp, the prefix goes before each stretch between added tokens, even one that starts with a space.
    prefix = [normalizers.Prepend("▁")] if spaced else []
    tokenizer.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", "▁")])
    stages = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*stages, decoders.Strip(" ", 1, 0)] if spaced else stages)
    return tokenizer


def _wordpiece(ids: dict[str, int], vocab: Mapping[str, Any]) -> Any:
    """The file marks the pieces that start a word, whereas WordPiece marks the others. Older files mark no [NAME]."""

    def piece(token: str) -> str:
        return token[1:] if token.startswith("▁") else token if re.fullmatch(r"\[.+\]", token) else f"##{token}"

    kinds = dict(enumerate(vocab.get("token_type", ())))
    pieces = {token if kinds.get(number) == CONTROL else piece(token): number for token, number in ids.items()}
    tokenizer = Tokenizer(models.WordPiece(pieces, unk_token=vocab["tokens"][vocab.get("unknown_token_id", 100)]))
    lowercase, strip_accents = (vocab.get("normalizer.lowercase", True), vocab.get("normalizer.strip_accents"))
    tokenizer.normalizer = normalizers.BertNormalizer(lowercase=lowercase, strip_accents=strip_accents)
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()
    return tokenizer


def _unigram(ids: dict[str, int], vocab: Mapping[str, Any]) -> Any:
    scored = list(zip(vocab["tokens"], vocab["scores"], strict=True))
    tokenizer = Tokenizer(models.Unigram(scored, vocab.get("unknown_token_id", 2)))
    if charsmap := vocab.get("precompiled_charsmap"):
        tokenizer.normalizer = normalizers.Precompiled(bytes(byte % 256 for byte in charsmap))
    prefix = "always" if vocab.get("add_space_prefix") else "never"
    stages: list[pre_tokenizers.PreTokenizer] = [pre_tokenizers.Metaspace(prepend_scheme=prefix)]
    if vocab.get("remove_extra_whitespaces") and prefix == "always":
        stages.insert(0, pre_tokenizers.WhitespaceSplit())
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(stages)
    tokenizer.decoder = decoders.Metaspace(prepend_scheme=prefix)
    return tokenizer


# By `tokenizer.ggml.model`.
BUILDERS = {"gpt2": _byte_level, "llama": _sentencepiece, "gemma4": _sentencepiece, "bert": _wordpiece, "t5": _unigram}
