"""A GGUF file's tokenizer gives the ids of the one that it was converted from, for each kind of vocabulary."""

import io
import json
import random

import pytest
import sentencepiece
from sentencepiece.sentencepiece_model_pb2 import ModelProto
from tokenizers import Tokenizer as RawTokenizer

from tests.tiny import TOKENIZER_SOURCE
from treadle_engine.tokenizer import Tokenizer
from treadle_engine.weights.checkpoint import Checkpoint
from treadle_engine.weights.gguf.vocabulary import CONTROL, USER_DEFINED, tokenizer_files
from treadle_types.errors import ModelError

WORDS = ["the", "then", "The", "other", "banana", "aaaa", "a", "I'll", "'RE", "x86", "3", "3333", "3.14", "...", "=="]
WORDS += [
    "größer",
    "на",
    "我想",
    "(",
    ")",
    "/",
    "!",
    "<",
    ">",
    "<b>",
    " ",
    " ",
    " ",
    "  ",
    " " * 7,
    " " * 19,
    "\n",
    "\t",
]
UNSEEN = ["🦙", "ខ", "½", "e\u0301", "\r\n", "\u00a0", "\u3000", "\x00", "q"]
TRAINING = {"model_type": "bpe", "vocab_size": 700, "hard_vocab_limit": False, "byte_fallback": True, "minloglevel": 2}
TRAINING |= {"normalization_rule_name": "identity", "remove_extra_whitespaces": False, "num_threads": 1}
TRAINING |= {"allow_whitespace_only_pieces": True}
SPACE_RUNS = ["▁" * length for length in range(2, 17)]


def texts(seed, words, count=400):
    rng = random.Random(seed)
    return ["".join(rng.choices(words, k=rng.randrange(12))) for _ in range(count)]


def from_gguf(fields):
    return Tokenizer(RawTokenizer.from_str(json.dumps(tokenizer_files(fields)["tokenizer.json"])))


def trained(**options):
    """A small SentencePiece model, trained as those of language models are."""
    model, written = ModelProto(), io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts(0, WORDS, 2000)),
        model_writer=written,
        **TRAINING | options,
    )
    model.ParseFromString(written.getvalue())
    return model


def converted(model):
    """The fields that llama.cpp's converter writes for a SentencePiece model."""
    tokens = [each.piece.replace("▁", " ") if each.type == USER_DEFINED else each.piece for each in model.pieces]
    return {
        "model": "llama",
        "tokens": tokens,
        "scores": [each.score for each in model.pieces],
        "token_type": [each.type for each in model.pieces],
        "add_space_prefix": model.normalizer_spec.add_dummy_prefix,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }


def with_equal_space_runs():
    """As Llama 2's and Mistral's: runs of spaces share the lowest score."""
    model = trained(allow_whitespace_only_pieces=False)
    for run in sorted(SPACE_RUNS, key=lambda run: len(run).bit_count()):
        model.pieces.add(piece=run, score=-1e9)
    return model


SENTENCEPIECE = {
    "with a prefix": trained,
    "across words": lambda: trained(split_by_whitespace=False, split_digits=True),
    "with no bytes": lambda: trained(byte_fallback=False),
    "as Llama 2's": with_equal_space_runs,
    "as Gemma's": lambda: trained(add_dummy_prefix=False, user_defined_symbols=[*SPACE_RUNS, "\n", "\n\n", "<b>"]),
}


@pytest.mark.parametrize("kind", SENTENCEPIECE)
def test_a_sentencepiece_vocabulary_gives_the_ids_of_its_source(kind):
    model = SENTENCEPIECE[kind]()
    source = sentencepiece.SentencePieceProcessor(model_proto=model.SerializeToString())
    ours = from_gguf(converted(model))
    for text in texts(1, WORDS + UNSEEN):
        assert ours.encode(text) == source.encode(text), repr(text)
        assert kind == "with no bytes" or ours.decode(ours.encode(text)) == text
    # Each stretch between control tokens is a text of its own, as when the model was trained.
    for first, second in zip(texts(2, WORDS, 50), texts(3, WORDS, 50), strict=True):
        assert ours.encode(f"{first}</s><s>{second}", True) == [1, *source.encode(first), 2, 1, *source.encode(second)]


def test_phi3s_turn_markers_take_the_whitespace_after_them():
    fields = converted(trained(control_symbols=["<|end|>"]))
    plain, phi3 = from_gguf(fields), from_gguf(fields | {"general.architecture": "phi3"})
    assert phi3.encode("<s>\na<|end|>\n the") == plain.encode("<s>\na<|end|>the") != plain.encode("<s>\na<|end|>\n the")


@pytest.mark.parametrize(("bos", "eos"), [(False, False), (False, True), (True, True)])
def test_the_file_says_which_tokens_go_around_a_text(bos, eos):
    ours = from_gguf(converted(trained()) | {"add_bos_token": bos, "add_eos_token": eos})
    assert ours.encode("the", True) == [1] * bos + ours.encode("the") + [2] * eos


def test_a_vocabulary_with_no_scores_joins_in_the_order_of_its_tokens():
    fields = converted(trained())
    scored, unscored = from_gguf(fields), from_gguf(fields | {"scores": [-1000.0] * len(fields["tokens"])})
    assert all(unscored.encode(text) == scored.encode(text) for text in texts(4, WORDS))


def byte_level_fields(source, pre):
    tokens = [source.raw.id_to_token(number) for number in range(source.raw.get_vocab_size())]
    kinds = dict.fromkeys(source.added.values(), USER_DEFINED) | dict.fromkeys(source.special_ids, CONTROL)
    return {
        "model": "gpt2",
        "pre": pre,
        "tokens": tokens,
        "token_type": [kinds.get(number, 1) for number in range(len(tokens))],
        "merges": [" ".join(pair) for pair in json.loads(source.raw.to_str())["model"]["merges"]],
    }


@pytest.mark.parametrize(
    ("pre", "name"),
    [
        ("smollm", TOKENIZER_SOURCE),
        pytest.param("gpt-2", "openai-community/gpt2", marks=pytest.mark.slow),
        pytest.param("refact", "ibm-granite/granite-3.1-1b-a400m-instruct", marks=pytest.mark.slow),
        pytest.param("smaug-bpe", "HuggingFaceTB/SmolLM3-3B", marks=pytest.mark.slow),
        pytest.param("qwen2", "HuggingFaceTB/SmolLM3-3B", marks=pytest.mark.slow),
        pytest.param("qwen35", "HuggingFaceTB/SmolLM3-3B", marks=pytest.mark.slow),
        pytest.param("granite-docling", "ibm-granite/granite-docling-258M", marks=pytest.mark.slow),
    ],
)
def test_a_byte_level_vocabulary_gives_the_ids_of_its_source(pre, name):
    source = Tokenizer.load(Checkpoint.open(name))
    if "qwen" in pre:  # transformers' own rules for that family, on this vocabulary
        from transformers import Qwen2Tokenizer, Qwen3_5Tokenizer

        model, rules = json.loads(source.raw.to_str())["model"], Qwen2Tokenizer if pre == "qwen2" else Qwen3_5Tokenizer
        source = Tokenizer(rules(model["vocab"], list(map(tuple, model["merges"]))).backend_tokenizer)
    ours = from_gguf(byte_level_fields(source, pre))
    assert ours.special_ids == source.special_ids
    for text in texts(5, WORDS + UNSEEN + sorted(source.added)[:3]):
        assert ours.encode(text) == source.encode(text), repr(text)


def test_gemma4s_vocabulary_joins_in_the_order_of_its_merges():
    from transformers import GemmaTokenizer

    fields = converted(SENTENCEPIECE["as Gemma's"]()) | {"token_type": []}
    model = tokenizer_files(fields)["tokenizer.json"]["model"]
    merges = [tuple(pair) for pair in model["merges"] if " " not in "".join(pair)]
    random.Random(0).shuffle(merges)
    source = Tokenizer(GemmaTokenizer(model["vocab"], merges).backend_tokenizer)
    ours = from_gguf(fields | {"model": "gemma4", "merges": list(map(" ".join, merges))})
    for text in texts(6, WORDS + UNSEEN):
        assert ours.encode(text) == source.encode(text), repr(text)


@pytest.mark.parametrize(
    ("pre", "pieces"),
    [
        ("glm4", "I|'LL| pay| |123|45|€| (|HTTPServer漢字A|)"),
        ("pixtral", "I|'LL| pay| |1|2|3|4|5|€| (|HTTPServer漢字|A|)"),
        ("kimi-k2", "I'LL| pay| |123|45|€| (|HTTPServer|漢字|A|)"),
        ("deepseek-v3", "I|'LL| pay| |123|45|€| (|HTTPServer|漢字|A|)"),
        ("deepseek-llm", "I|'|LL| pay| |1|2|3|4|5|€| (|HTTPServer|漢字|A|)"),
        ("deepseek-coder", "I|'|LL| pay| |1|2|3|4|5|€| (|HTTPServer|漢字|A|)"),
        ("starcoder", "I|'|LL| pay|  |1|2|3|4|5|€| (|HTTPServer漢字A|)"),
    ],
)
def test_a_pre_tokenizer_splits_as_its_family_does(pre, pieces):
    raw = from_gguf({"model": "gpt2", "pre": pre, "tokens": ["a"], "merges": []}).raw
    text = pieces.replace("|", "")
    assert "|".join(text[start:end] for _, (start, end) in raw.pre_tokenizer.pre_tokenize_str(text)) == pieces


@pytest.mark.parametrize(
    ("tokens", "ends"),
    [
        ("<|end|> <|return|> <|call|>", [1, 2]),
        ("<eos> <turn|> <|tool_response> <|turn>", [0, 1, 2]),
        ("a <|end|>", [1]),
    ],
)
def test_a_turn_ends_at_the_tokens_that_its_family_ends_with(tokens, ends):
    files = tokenizer_files({"model": "gpt2", "pre": "gpt-4o", "tokens": tokens.split(), "merges": []})
    assert files["generation_config.json"]["eos_token_id"] == ends


@pytest.mark.parametrize(("pre", "is_composed"), [("smollm", True), ("qwen2", False)])
def test_the_file_may_say_whether_text_is_composed(pre, is_composed):
    fields = {"model": "gpt2", "pre": pre, "tokens": ["a"], "merges": [], "normalizer.nfc": is_composed}
    assert tokenizer_files(fields)["tokenizer.json"]["normalizer"] == ({"type": "NFC"} if is_composed else None)


def test_an_unknown_pre_tokenizer_is_refused_by_name():
    with pytest.raises(ModelError, match="'poro-chat'"):
        tokenizer_files({"model": "gpt2", "pre": "poro-chat", "tokens": ["a"], "merges": []})
