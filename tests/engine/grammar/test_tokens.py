"""Constraints over real vocabularies."""

import json
import random
from functools import cache

import pytest
import tokenizers

from tests.engine.grammar.walking import allowed, program_of, takes
from treadle_engine.grammar.matchers import memo
from treadle_engine.grammar.vocabulary import Vocabulary
from treadle_engine.tokenizer import Tokenizer
from treadle_engine.weights.checkpoint import Checkpoint
from treadle_types.grammar import Free, Json, Marker, OneOf, Regex, Repeat, Series, Text

SMALL, GRANITE, LARGE = (
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "ibm-granite/granite-3.1-1b-a400m-instruct",
    "HuggingFaceTB/SmolLM3-3B",
)
PROPERTIES = {
    "customer_name": {"type": "string", "maxLength": 12},
    "size": {"enum": ["small", "smaller"]},
    "tags": {"type": "array", "items": {"type": "string", "pattern": "^[a-zé]{1,4}$"}, "maxItems": 2},
    "note": {"type": "integer"},
}
RECORD = Json(json.dumps({"type": "object", "properties": PROPERTIES, "required": ["customer_name", "size"]}))
both_matchers = pytest.mark.parametrize("matcher", ["llguidance", "xgrammar"])


@cache
def load(name):
    """With more ids than the tokenizer has, and two that end a sequence."""
    tokenizer = Tokenizer.load(Checkpoint.open(name))
    return tokenizer, Vocabulary.of(tokenizer, tokenizer.raw.get_vocab_size() + 45, sorted(tokenizer.special_ids)[:2])


@both_matchers
@pytest.mark.parametrize(
    ("name", "marker", "length"),
    [
        (SMALL, "<tool_call>", 5),  # plain text
        (SMALL, "<repo_name>", 1),  # special
        pytest.param(GRANITE, "<|tool_call|>", 1, marks=pytest.mark.slow),  # special
        pytest.param(LARGE, "<tool_call>", 1, marks=pytest.mark.slow),  # added, but not special
    ],
)
def test_free_text_gives_way_to_a_marker(name, marker, length, matcher):
    tokenizer, vocabulary = load(name)
    call = Series((Marker(marker + "\n"), Json('{"type": "boolean"}')))
    program = program_of(Series((Free((marker,)), Repeat(call, 0, 1))), matcher, vocabulary)
    assert len(tokenizer.encode(marker)) == length
    assert takes(program, tokenizer.encode(f"Sure <tool é😀 {marker}\ntrue"))
    assert takes(program, tokenizer.encode("No call."))
    assert not takes(program, tokenizer.encode(f"{marker} and more"))
    in_pieces = [token for character in f"{marker}\ntrue" for token in tokenizer.encode(character)]
    assert takes(program, in_pieces) == (length > 1)


@both_matchers
def test_only_text_is_allowed_in_a_string_and_each_eos_at_the_end(matcher):
    tokenizer, vocabulary = load(SMALL)
    constraint = program_of(Json('{"type": "string"}'), matcher, vocabulary).start()
    assert all(map(constraint.accept, tokenizer.encode('"a')))
    inside = set(allowed(constraint, vocabulary))
    assert len(inside) > 40_000
    assert not inside & tokenizer.special_ids
    assert max(inside) < tokenizer.raw.get_vocab_size()
    assert not any(map(constraint.accept, [*tokenizer.special_ids, vocabulary.size - 1, vocabulary.size, -1]))
    twin = constraint.fork()
    assert constraint.accept(*tokenizer.encode('"'))
    assert set(allowed(constraint, vocabulary)) == vocabulary.eos_ids
    assert constraint.is_finished()
    assert not twin.is_finished()
    assert set(allowed(twin, vocabulary)) == inside


@both_matchers
@pytest.mark.parametrize("name", [SMALL, pytest.param(LARGE, marks=pytest.mark.slow)])
@pytest.mark.parametrize("customer", ["Ada", "", "$5 (é)", "😀"])
def test_forced_tokens_are_those_that_the_tokenizer_would_give(name, customer, matcher):
    tokenizer, vocabulary = load(name)
    tokens = tokenizer.encode(json.dumps({"customer_name": customer, "size": "smaller"}, ensure_ascii=False))
    constraint, forced_count = record(name, matcher).start(), 0
    for index, token in enumerate(tokens):
        forced = list(constraint.forced_tokens())
        assert forced == tokens[index : index + len(forced)]
        assert token in allowed(constraint, vocabulary)
        assert constraint.accept(token)
        forced_count += bool(forced)
    assert forced_count >= 5


@cache
def record(name, matcher):
    return program_of(RECORD, matcher, load(name)[1])


@both_matchers
def test_text_that_spells_a_special_token_stays_text(matcher):
    tokenizer, vocabulary = load(SMALL)
    constraint = program_of(Text("a<|im_start|>b c d"), matcher, vocabulary).start()
    forced = constraint.forced_tokens()
    assert tokenizer.decode(forced).startswith("a<|im_start|>b")
    assert not set(forced) & tokenizer.special_ids


def test_a_marker_that_ends_the_sequence_is_where_the_grammar_ends():
    tokenizer, vocabulary = load(SMALL)
    end = tokenizer.decode([min(vocabulary.eos_ids)])
    assert takes(program_of(Series((Free((end,)), Marker(end))), None, vocabulary), tokenizer.encode("Hi"))


def test_a_marker_is_forced_with_the_text_around_it_and_a_long_text_in_parts():
    tokenizer, vocabulary = load(SMALL)
    constraint = program_of(Marker("one<repo_name>two"), None, vocabulary).start()
    assert list(constraint.forced_tokens()) == tokenizer.encode("one<repo_name>two")
    constraint = program_of(Regex("(( word){1000}){1000000}"), None, vocabulary).start()
    assert 0 < len(constraint.forced_tokens()) < 200


def test_sentencepiece_forces_no_opening_space():
    pieces = ["<unk>", "▁", "▁ab", "ab", "a", "b", "\n", "c"]
    raw = tokenizers.Tokenizer(tokenizers.models.Unigram([(piece, -1.0) for piece in pieces], 0))
    raw.pre_tokenizer, raw.decoder = tokenizers.pre_tokenizers.Metaspace(), tokenizers.decoders.Metaspace()
    vocabulary = Vocabulary.of(Tokenizer(raw), len(pieces), [0])
    assert program_of(Text("ab abc"), None, vocabulary).start().forced_tokens() == (3, 2, 7)


@pytest.mark.parametrize(("matcher", "room"), [("llguidance", 1 << 25), ("llguidance", 60_000), ("xgrammar", 1 << 25)])
def test_remembered_answers_are_the_matchers_own(matcher, room, monkeypatch):
    monkeypatch.setattr(memo, "_MAX_BYTES", room)
    tokenizer, vocabulary = load(SMALL)
    closer = OneOf((Marker("<repo_name>"), Marker("</think>")))
    program = program_of(
        Series((Free(("<repo_name>", "</think>")), closer, Regex(r"\n{0,2}"), RECORD)), matcher, vocabulary
    )
    likely = {
        token
        for text in ("<repo_name>", '"', '",', "]", ",", "}", "tags", "note", "é")
        for token in tokenizer.encode(text)
    }
    rng, finished = random.Random(0), 0
    for _ in range(25):
        remembering, bare = program.start(), program.memo.start.fork()
        for _ in range(60):
            options = allowed(bare, vocabulary)
            assert options.tobytes() == allowed(remembering, vocabulary).tobytes()
            assert all(map(bare.fork().accept, remembering.forced_tokens()))
            assert bare.is_finished() == remembering.is_finished()
            if bare.is_finished():
                finished += 1
                break
            closing = [token for token in sorted(likely) if token in options]
            token = int(rng.choice(closing if closing and rng.random() < 0.6 else options))
            assert bare.accept(token)
            assert remembering.accept(token)
    assert finished >= 5
    assert program.memo.weight() < room * 1.5


@both_matchers
def test_characters_spelled_byte_by_byte_share_what_is_remembered(matcher):
    program = program_of(Regex("([^一-丯é😀]|😀x)*"), matcher)
    rng, vocabulary, weights = random.Random(0), program.memo.vocabulary, []
    for _ in range(2):
        remembering, bare = program.start(), program.memo.start.fork()
        codes = [
            rng.randrange(*rng.choice([(0x100, 0x800), (0x4E30, 0xD800), (0x20000, 0x110000)])) for _ in range(900)
        ]
        for byte in "".join(map(chr, codes)).encode() + "è丰😁😀x".encode():
            assert allowed(bare, vocabulary).tobytes() == allowed(remembering, vocabulary).tobytes()
            assert bare.accept(byte) and remembering.accept(byte)
        weights.append(program.memo.weight())
    assert weights[1] - weights[0] < 50_000
