"""The tokenizer and the incremental detokenizer, against the `tokenizers` package's own whole decode."""

import json
import random
import shutil
import sys

import pytest
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers

from tests.engine.driving import load
from tests.tiny import TOKENIZER_SOURCE, tiny_checkpoint
from treadle_engine.generation.tokens.detokenizer import Detokenizer
from treadle_engine.generation.tokens.sampler import BadWords, word_splits
from treadle_engine.tokenizer import Tokenizer
from treadle_engine.weights.checkpoint import Checkpoint
from treadle_types.errors import ModelError, RequestError

TEXTS = ["the cat sat", " the  cat\n\tsat ", "naïve 日本語 🧵👩‍👩‍👧 the end", "a � b", "<0x41> Ġ"]


def sentencepiece(style):
    pieces = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁thecas", "▁the", "▁cat", "▁▁", "at"]
    raw = tokenizers.Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], 0, byte_fallback=True))
    if style == "strip":
        raw.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        stages = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    elif style == "metaspace":
        raw.pre_tokenizer = pre_tokenizers.Metaspace()
        stages = [decoders.Metaspace(), decoders.ByteFallback()]
    else:
        raw.normalizer = normalizers.Replace(" ", "▁")
        stages = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    raw.decoder = decoders.Sequence(stages)
    raw.add_special_tokens(["<s>"])
    return Tokenizer(raw)


@pytest.fixture(scope="module")
def checkpoint():
    return Checkpoint.open(TOKENIZER_SOURCE)


@pytest.fixture(scope="module")
def byte_level(checkpoint):
    return Tokenizer.load(checkpoint)


def stream(tokenizer, ids, stops=(), hidden=(), opens_text=True):
    detokenizer, pieces = Detokenizer(tokenizer, hidden, stops, opens_text), []
    for token in ids:
        pieces.append(detokenizer.push(token))
        if detokenizer.stopped:
            break
    return [*pieces, detokenizer.finish()]


@pytest.mark.parametrize("style", ["bytes", "strip", "metaspace", "no prefix"])
@pytest.mark.parametrize("text", TEXTS)
def test_pieces_join_to_the_whole_decode(byte_level, style, text):
    tokenizer = byte_level if style == "bytes" else sentencepiece(style)
    ids = tokenizer.encode(text)
    assert "".join(stream(tokenizer, ids)) == tokenizer.decode(ids) == tokenizer.raw.decode(ids)


def test_random_tokens_decode_as_the_library_does(byte_level):
    rng = random.Random(0)
    for _ in range(300):
        ids = [rng.randrange(rng.choice([260, 49152, 49200])) for _ in range(20)]
        assert "".join(stream(byte_level, ids)) == byte_level.raw.decode(ids, skip_special_tokens=False)
        assert "".join(stream(byte_level, ids, hidden=byte_level.special_ids)) == byte_level.raw.decode(ids)
        assert byte_level.decode(ids, skip_special_tokens=True) == byte_level.raw.decode(ids)


def test_a_continuation_keeps_its_leading_space():
    tokenizer = sentencepiece("strip")
    first, *rest = tokenizer.encode("the cat sat")
    assert tokenizer.decode([first]) + "".join(stream(tokenizer, rest, opens_text=False)) == "the cat sat"


def test_stop_strings_cut_the_text_wherever_tokens_fall(byte_level):
    rng = random.Random(0)
    for _ in range(500):
        parts = ["".join(rng.choices("ab é🧵", k=rng.randint(1, 3))) for _ in range(8)]
        stop = "".join(rng.choices("ab é🧵", k=rng.randint(1, 3)))
        ids = [token for part in parts for token in byte_level.encode(part)]
        assert "".join(stream(byte_level, ids, [stop, "never"])) == "".join(parts).split(stop)[0]


def test_only_what_may_become_a_stop_is_held_back(byte_level):
    assert stream(byte_level, byte_level.encode("one two three"), ["two four"]) == ["one", " ", "two three", ""]


def test_vocabulary_files_alone_are_converted(checkpoint, byte_level, tmp_path):
    for file in ("config.json", "vocab.json", "merges.txt", "tokenizer_config.json"):
        shutil.copyfile(checkpoint.folder / file, tmp_path / file)
    converted = Tokenizer.load(Checkpoint.open(tmp_path))
    text = "<|im_start|>" + TEXTS[2]
    assert converted.encode(text) == byte_level.encode(text)
    assert converted.decode(converted.encode(text)) == text


def test_tokens_listed_only_in_the_config_are_added(checkpoint, tmp_path):
    for file in ("config.json", "tokenizer.json"):
        shutil.copyfile(checkpoint.folder / file, tmp_path / file)
    listed = {"49152": {"content": "<|late|>", "special": True}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": listed}))
    tokenizer = Tokenizer.load(Checkpoint.open(tmp_path))
    assert tokenizer.encode("<|late|>") == [49152] and 49152 in tokenizer.special_ids


def test_a_missing_tokenizer_is_none_and_a_damaged_one_is_an_error(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    assert Tokenizer.load(Checkpoint.open(tmp_path)) is None
    (tmp_path / "tokenizer.json").write_text("{")
    with pytest.raises(ModelError, match="cannot read the tokenizer"):
        Tokenizer.load(Checkpoint.open(tmp_path))


def test_a_lone_surrogate_is_refused(byte_level):
    with pytest.raises(RequestError, match="character 2"):
        byte_level.encode("ab\ud800")


def test_a_word_of_the_vocabulary_that_only_the_config_calls_special_is_one_token(checkpoint, tmp_path):
    for file in ("config.json", "tokenizer_config.json"):
        shutil.copyfile(checkpoint.folder / file, tmp_path / file)
    (tmp_path / "tokenizer.json").write_text(json.dumps(checkpoint.json("tokenizer.json") | {"added_tokens": []}))
    tokenizer = Tokenizer.load(Checkpoint.open(tmp_path))
    assert tokenizer.encode("<|im_start|><|im_end|>") == [1, 2] and {1, 2} <= tokenizer.special_ids


@pytest.mark.parametrize("style", ["strip", "metaspace", "no prefix"])
@pytest.mark.parametrize("text", ["the cat", "the\ncat", 'the "cat'])
def test_a_bad_word_is_banned_with_or_without_a_space_under_sentencepiece(style, text):
    tokenizer = sentencepiece(style)
    *start, last = tokenizer.encode(text)
    assert last in BadWords(word_splits(["cat"], tokenizer, 1000)).banned_after(start)


def test_a_checkpoint_with_only_a_sentencepiece_model_is_read(tmp_path):
    import sentencepiece

    with (tmp_path / "tokenizer.model").open("wb") as file:
        options = {"model_type": "bpe", "vocab_size": 290, "byte_fallback": True, "minloglevel": 2}
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(TEXTS[:2] * 9), model_writer=file, hard_vocab_limit=False, **options
        )
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    theirs = sentencepiece.SentencePieceProcessor(str(tmp_path / "tokenizer.model"))
    assert Tokenizer.load(Checkpoint.open(tmp_path)).encode("the cat sat") == theirs.encode("the cat sat")


OWN_CODE = """
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

class Own(PreTrainedTokenizerFast):
    def __init__(self, *arguments, **options):
        raw = Tokenizer(models.WordLevel({"?": 0, "own": 7}, "?"))
        raw.pre_tokenizer = pre_tokenizers.Whitespace()
        super().__init__(tokenizer_object=raw)
"""


def test_a_tokenizers_own_code_runs_only_when_trusted(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr("sys.path", sys.path.copy())
    tiny_checkpoint(folder := tmp_path / "model", num_hidden_layers=1)
    (folder / "own.py").write_text(OWN_CODE)
    config = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": [None, "own.Own"]}}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    with pytest.raises(ModelError, match="trust_remote_code=True"):
        load(folder)
    with load(folder, trust_remote_code=True) as engine:
        assert engine.tokenizer.encode("own word") == [7, 0]
