"""Tokenizers in tiktoken's files, against the tiktoken package under the patterns that the models' own code states."""

import json
import random
import re
from base64 import b64encode

import pytest
import tiktoken

from tests.tiny import tiny_checkpoint
from treadle import LLM
from treadle_engine.generation.engine import Engine
from treadle_engine.tokenizer import Tokenizer
from treadle_engine.weights.checkpoint import Checkpoint
from treadle_types.errors import ModelError

ENDINGS, LEAD = "(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?"
REST = r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
V1 = rf"{ENDINGS}|{LEAD}\p{{L}}+|\p{{N}}|{REST}"  # Grok-2's and Kimi-Audio's
K2 = rf"[\p{{Han}}]+|{LEAD}{UPPER}*{LOWER}+{ENDINGS}?|{LEAD}{UPPER}+{LOWER}*{ENDINGS}?|\p{{N}}{{1,3}}|{REST}"
POSSESSIVE = r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}++|\p{N}{1,3}+"
POSSESSIVE += r"| ?[^\s\p{L}\p{N}]++[\r\n]*+|\s++$|\s*[\r\n]|\s+(?!\S)|\s"
CL100K = rf"{ENDINGS}|{LEAD}\p{{L}}+|\p{{N}}{{1,3}}|{REST}"
PIECES = [
    *"aaabbAB12  \n\n\r\t'.$",
    *"é日本ーあſǅ½٣🧵\u0301\u00a0\u0085\u180e\u2028\u3000\x00\x1c",
    "'s",
    "'LL",
    "1212",
]
GROK_SPECIAL = {"<|pad|>": 0, "<|separator|>": 1, "<|eos|>": 2, "<|reserved_3|>": 3}
SIZE = 1000


def random_text(rng, pieces=PIECES):
    return "".join(rng.choices(pieces, k=rng.randrange(40)))


def random_ranks(seed, first=0):
    """Stretches of text in no order, so that merges tie, cross words' ends and rank below their own parts."""
    rng, tokens = random.Random(seed), dict.fromkeys(bytes([byte]) for byte in range(256))
    while len(tokens) < SIZE:
        data = random_text(rng).encode()
        start = rng.randrange(len(data) + 1)
        tokens[data[start : start + rng.randint(2, 5)] or b"a"] = None
    return {token: rank for rank, token in enumerate(rng.sample(list(tokens), SIZE), first)}


def write_grok(folder, seed=0, **changes):
    ranks, special = random_ranks(seed, len(GROK_SPECIAL)), {text.encode(): n for text, n in GROK_SPECIAL.items()}
    content = {"word_split": "V1", "vocab_size": SIZE + len(special)}
    for key, tokens in (("regular_tokens", ranks), ("special_tokens", special)):
        content[key] = [{"bytes": list(token), "token": rank} for token, rank in tokens.items()]
    (folder / "tokenizer.tok.json").write_text(json.dumps(content | changes))
    return tiktoken.Encoding("", pat_str=changes.get("pat_str", V1), mergeable_ranks=ranks, special_tokens=GROK_SPECIAL)


def write_kimi(folder, seed=0, module="tokenization_kimia", pattern=V1):
    ranks, special = random_ranks(seed), {"[BOS]": SIZE, "[EOS]": SIZE + 1, "<|im_media_begin|>": SIZE + 18}
    (folder / "tiktoken.model").write_bytes(b"".join(b"%s %d\n" % (b64encode(t), n) for t, n in ranks.items()))
    config = {"added_tokens_decoder": {n: {"content": text, "special": True} for text, n in special.items()}}
    if module:
        config["auto_map"] = {"AutoTokenizer": [f"{module}.TikTokenTokenizer", None]}
        (folder / f"{module}.py").write_text("raise SystemExit('this must not run')")
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return tiktoken.Encoding("", pat_str=pattern, mergeable_ranks=ranks, special_tokens=special)


def write_phi(folder, seed=0):
    ranks, places = random_ranks(seed), {"endoftext": 1, "user": 6, "assistant": 7, "end": 10, "dummy_id_86": 95}
    special = {f"<|{name}|>": SIZE + place for name, place in places.items()}
    (folder / "cl100k_base.tiktoken").write_bytes(b"".join(b"%s %d\n" % (b64encode(t), n) for t, n in ranks.items()))
    turns = "{% for m in messages %}<|{{ m.role }}|>\n{{ m.content }}<|end|>\n{% endfor %}"
    config = {
        "auto_map": {"AutoTokenizer": ["tokenization_phi3_small.Phi3SmallTokenizer", None]},
        "bos_token": "<|endoftext|>",
        "chat_template": "{{ bos_token }}" + turns + "{{ '<|assistant|>\\n' }}",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return tiktoken.Encoding("", pat_str=CL100K, mergeable_ranks=ranks, special_tokens=special)


def load(folder, **options):
    return Tokenizer.load(Checkpoint("model", folder), **options)


LAYOUTS = {
    "grok-2": (write_grok, {}),
    "with its own pattern": (write_grok, {"pat_str": POSSESSIVE}),
    "kimi-audio": (write_kimi, {}),
    "kimi-k2": (write_kimi, {"module": "tokenization_kimi", "pattern": K2}),
    "with no code": (write_kimi, {"module": None}),
    "phi-3-small": (write_phi, {}),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("seed", range(3))
def test_random_text_and_tokens_are_read_as_tiktoken_reads_them(tmp_path, layout, seed):
    write, options = LAYOUTS[layout]
    theirs, rng = write(tmp_path, seed, **options), random.Random(seed)
    ours = load(tmp_path, trust_remote_code=seed == 0)
    for _ in range(300):
        text = random_text(rng, [*rng.choice([PIECES, "ab", "1 \n"]), *sorted(theirs.special_tokens_set)[:1]])
        assert ours.encode(text, add_special_tokens=True) == theirs.encode(text, allowed_special="all"), text
        ids = rng.choices(range(SIZE), k=8)
        assert ours.decode(ids) == theirs.decode(ids)


def test_special_tokens_come_from_the_config_and_then_from_what_the_code_states(tmp_path):
    write_kimi(tmp_path)
    listed = {SIZE + 2: {"content": "<think>", "special": False}}
    config = json.loads((tmp_path / "tokenizer_config.json").read_text()) | {"added_tokens_decoder": listed}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    tokenizer = load(tmp_path)
    ids = tokenizer.encode("[EOS]<think><|reserved_token_4|><|im_kimia_text_eos|><|reserved_token_406|>")
    assert [token - SIZE for token in ids] == [1, 2, 10, 24, 420]
    assert tokenizer.decode(ids, skip_special_tokens=True) == "<think>"


@pytest.mark.parametrize(("write", "end"), [(write_grok, 2), (write_kimi, SIZE + 24)])
def test_a_model_follows_grammars_and_ends_on_the_tokenizers_own_end_tokens(tmp_path, write, end):
    tiny_checkpoint(tmp_path, vocab_size=1440, num_hidden_layers=1, eos_token_id=None)
    theirs = write(tmp_path)
    schema = {"type": "object", "properties": {"日本": {"enum": ["é🧵", 12]}}, "required": ["日本"]}
    with LLM(tmp_path) as llm:
        for seed in range(3):
            options = {"temperature": 1, "seed": seed}
            assert re.fullmatch("[ab日🧵]{9}", llm.generate("a", regex="[ab日🧵]{9}", **options).text)
            assert llm.generate("a", schema=schema | {"additionalProperties": False}, **options).parsed["日本"] in (
                "é🧵",
                12,
            )
        reply = llm.generate("ab 12", logit_bias={end: 100}, max_tokens=5)
        assert (reply.text, list(reply.token_ids)) == ("", [end])
        assert reply.usage.prompt_tokens == len(theirs.encode("ab 12"))


def test_grok_has_a_chat_format_in_which_text_stays_text(tmp_path, monkeypatch):
    tiny_checkpoint(tmp_path, vocab_size=1440, num_hidden_layers=1)
    theirs, prompts = write_grok(tmp_path), []
    submit = Engine.submit
    monkeypatch.setattr(Engine, "submit", lambda *given: prompts.append(given[1].prompt) or submit(*given))
    with LLM(tmp_path) as llm:
        llm.chat(" ab<|eos|> ", system="B", max_tokens=1)
    parts = map(theirs.encode_ordinary, ("System: B", "\n\nHuman: ab<|eos|>", "\n\nAssistant:"))
    assert list(prompts[0]) == [*next(parts), 1, *next(parts), 1, *next(parts)]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_an_editor_saved_again_is_the_same(tmp_path, encoding):
    theirs, file = write_kimi(tmp_path), tmp_path / "tiktoken.model"
    file.write_text(file.read_text() + "\n\n", encoding, newline="\r\n")
    assert load(tmp_path).encode("abab 日本") == theirs.encode("abab 日本")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"word_split": "V2"}, "word_split must be 'V1'"),
        ({"vocab_size": 5}, "vocab_size is 5"),
        ({"regular_tokens": [{"bytes": [97], "token": 4}], "vocab_size": None}, "no token is the byte 0x00"),
        ({"special_tokens": [{"bytes": [60, 62], "token": 9}], "vocab_size": None}, "two tokens have the id 9"),
        ({"special_tokens": [{"bytes": [97], "token": 0}], "vocab_size": None}, "the same text"),
        ({"special_tokens": [{"bytes": [60, 62], "token": 2**31}], "vocab_size": None}, "is not an id"),
        ({"special_tokens": [{"bytes": 2**40, "token": 0}]}, "not iterable"),
        ({"special_tokens": [{"bytes": [60]}]}, "lacks 'token'"),
        ({"pat_str": "(ab){1,2}+"}, "possessive count"),
    ],
)
def test_a_malformed_grok_file_is_refused_with_the_cause(tmp_path, changes, cause):
    write_grok(tmp_path, **changes)
    with pytest.raises(ModelError, match=f"tokenizer.tok.json: .*{cause}"):
        load(tmp_path)


def test_a_damaged_line_is_named_and_unknown_code_is_not_guessed_at(tmp_path):
    write_kimi(tmp_path)
    with (tmp_path / "tiktoken.model").open("a") as file:
        file.write("YW")
    with pytest.raises(ModelError, match=f"tiktoken.model: line {SIZE + 1}"):
        load(tmp_path)
    write_kimi(tmp_path, module="tokenization_other")
    with pytest.raises(ModelError, match="code of its own"):
        load(tmp_path)
