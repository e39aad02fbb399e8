"""T5 and BART against transformers, and under the engine's batching, caches and grammars."""

import json
import random
import shutil

import pytest
import torch
import transformers

from tests.engine.driving import Call, ask, load
from tests.sdk.server.serving import serving
from tests.tiny import randomize_vectors
from treadle import LLM, ContextLengthError, ModelError, RequestError, SchemaError
from treadle.cores import open_core
from treadle_engine import Checkpoint, Tokenizer
from treadle_engine.generation.encoder_decoder.json_tokens import ValueEnds, spell_missing_characters

FLAN = "google/flan-t5-small"
T5 = {"d_model": 48, "d_kv": 20, "num_heads": 3, "d_ff": 72, "num_layers": 2, "decoder_start_token_id": 0}
T5 |= {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 20, "n_positions": 160}
BART = {"d_model": 48, "encoder_layers": 2, "decoder_layers": 3, "max_position_embeddings": 160, "init_std": 0.15}
BART |= {"encoder_attention_heads": 2, "decoder_attention_heads": 3, "encoder_ffn_dim": 72, "decoder_ffn_dim": 40}
CASES = {
    "t5": ("t5", T5),
    "flan": (
        "t5",
        T5
        | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False, "num_layers": 3, "num_decoder_layers": 2},
    ),
    "bart": ("bart", BART),
    "bart, scaled and untied": ("bart", BART | {"scale_embedding": True, "tie_word_embeddings": False}),
}
PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 8}, "adult": {"type": "boolean"}},
    "required": ["name", "adult"],
    "additionalProperties": False,
}


def save(folder, case, vocab_size=300, tokenizer=None):
    torch.manual_seed(0)
    kind, sizes = CASES[case]
    config = transformers.AutoConfig.for_model(kind, vocab_size=vocab_size, **sizes)
    model = randomize_vectors(transformers.AutoModelForSeq2SeqLM.from_config(config)).eval()
    if kind == "bart":
        model.final_logits_bias.normal_()
        model.generation_config.forced_bos_token_id, model.generation_config.forced_eos_token_id = 0, None
    model.save_pretrained(folder)
    if tokenizer:
        shutil.copyfile(Checkpoint.open(tokenizer).folder / "tokenizer.json", folder / "tokenizer.json")
    return model


def prompts(*lengths):
    return [random.Random(length).choices(range(3, 300), k=length) for length in lengths]


@torch.no_grad()
def assert_like_transformers(model, prompt, answer):
    """Compares the likeliest tokens, and the sampled one, at every position."""
    start = [0] if model.config.model_type == "t5" else [2, 0]
    read = torch.tensor([[*start, *answer.token_ids[:-1]]])
    expected = model(torch.tensor([prompt]), decoder_input_ids=read).logits[0, len(start) - 1 :].log_softmax(-1)
    assert answer.last.error is None
    for entry, row in zip(answer.logprobs, expected, strict=True):
        tokens, logprobs = zip((entry.token_id, entry.logprob), *entry.top, strict=True)
        assert logprobs == pytest.approx(row[list(tokens)].tolist(), abs=1e-3)


def sample(engine, prompt, **options):
    return Call(engine, prompt, **{"temperature": 3, "seed": 1, "logprobs": 5, "ignore_eos": True} | options)


@pytest.fixture(scope="module", params=["flan", "bart"])
def tiny(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("encoder_decoder")
    return save(folder, request.param), folder


@pytest.fixture(scope="module", params=[("flan", 32128, FLAN), ("bart", 50265, "FacebookAI/roberta-base")], ids=str)
def with_tokenizer(request, tmp_path_factory):
    model = save(folder := tmp_path_factory.mktemp("with_tokenizer"), *request.param)
    with LLM(folder) as llm:
        yield llm, model, folder


@pytest.mark.parametrize("backend", ["native", "reference"])
@pytest.mark.parametrize("case", CASES)
def test_every_position_of_a_batch(tmp_path, case, backend):
    model, batch = save(tmp_path, case), prompts(1, 16, 17, 160)
    with load(tmp_path, backend=backend) as engine:
        assert not engine.fallback
        for prompt, call in [(prompt, sample(engine, prompt, max_tokens=36)) for prompt in batch]:
            assert len(call.wait().token_ids) == 36
            assert_like_transformers(model, prompt, call.wait())


def test_preempted_answers_are_computed_again_in_chunks(tiny):
    model, folder = tiny
    with load(folder) as engine:
        size = 14 * engine.model.page_bytes
    with load(folder, kv_cache_size=size, max_context=64, step_tokens=64) as engine:
        for prompt, call in [(prompt, sample(engine, prompt, max_tokens=60)) for prompt in prompts(2, 3, 20, 33, 64)]:
            assert_like_transformers(model, prompt, call.wait())
        assert engine.stats.preemptions > 0
        assert engine.stats.pages_free == engine.stats.pages


def test_only_an_equal_prompt_is_taken_from_the_cache(tiny):
    model, folder = tiny
    (prompt,) = prompts(40)
    with load(folder) as engine:
        for own, cached in ((prompt, 0), (prompt, 40), ([*prompt[:-1], 7], 0), (prompt[:24], 0)):
            (call := sample(engine, own, n=3)).wait()
            for answer in call.answers:
                assert answer.last.cached_tokens == cached
                assert_like_transformers(model, own, answer)
        assert engine.stats.prompt_tokens == 3 * 40 + 24


@pytest.mark.parametrize(
    ("ours", "theirs"), [({}, {}), ({"repetition_penalty": 3.0},) * 2, ({"beam_width": 3}, {"num_beams": 3})]
)
def test_greedy_and_beam_search_write_what_transformers_does(tiny, ours, theirs):
    model, folder = tiny
    (prompt,), start = prompts(21), 1 if model.config.model_type == "t5" else 2
    expected = model.generate(torch.tensor([prompt]), max_length=start + 20, min_length=start + 20, **theirs)
    with load(folder, speculation="lookup") as engine:
        assert ask(engine, prompt, max_tokens=20, min_tokens=20, **ours).token_ids == expected[0, start:].tolist()


def test_the_prompt_and_the_answer_each_have_the_whole_context(tiny):
    with load(tiny[1], max_context=20) as engine:
        answer = ask(engine, prompts(20)[0], max_tokens=99, ignore_eos=True)
        assert len(answer.token_ids) == 20 - len(engine.model.start_tokens)
        with pytest.raises(ContextLengthError, match="21 tokens, and the model's encoder reads 20"):
            ask(engine, prompts(21)[0])


@pytest.mark.parametrize(
    "options",
    [
        {"tensor_parallel": 2},
        {"pipeline_parallel": 2},
        {"draft_model": "other"},
        {"speculation": "head"},
        {"fallback": True},
        {"step_tokens": 32},
        {"max_context": 20_000},
    ],
    ids=str,
)
def test_load_options_are_refused_by_name(tiny, options):
    with pytest.raises(ModelError, match=next(iter(options))):
        LLM(tiny[1], **options)


def test_request_options_are_refused_by_name(with_tokenizer):
    llm = with_tokenizer[0]
    for options in ({"prompt_logprobs": True}, {"adapter": "other"}):
        with pytest.raises(RequestError, match=f"{next(iter(options))} does not apply"):
            llm.generate("Hello", **options)
    with pytest.raises(RequestError, match="continue_final_message does not apply"):
        llm.chat(
            [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "He"}], continue_final_message=True
        )


def test_schemas_and_choices(with_tokenizer):
    llm = with_tokenizer[0]
    assert llm.generate("Who?", schema=PERSON).parsed.keys() == {"name", "adult"}
    assert llm.chat("Which?", choices=["the first", "{second}"]).text in ("the first", "{second}")
    assert llm.chat("Which?", choices=[" spaced"]).text == " spaced"
    for shape in ({"regex": "[ab]c"}, {"grammar": 'start: "ac" | "bc"'}, {"grammar": 'root ::= "ac" | "bc"'}):
        assert llm.generate("Which?", **shape).text in ("ac", "bc")


def test_a_choice_that_cannot_be_written_is_refused_though_another_can(tmp_path):
    save(tmp_path, "flan", 32128, FLAN)
    with LLM(tmp_path) as llm:
        for shape in ({"choices": ["Paris", "東京"]}, {"schema": {"enum": ["Paris", "東京"]}}):
            with pytest.raises(SchemaError, match="a choice needs '東'"):
                llm.generate("Which?", **shape)
        assert llm.generate("Which?", choices=["Zürich", "a ~ b"]).text in ("Zürich", "a ~ b")
        assert llm.generate("Which?", schema={"enum": ["Zürich"], "description": "東京"}).parsed == "Zürich"


@pytest.mark.parametrize(
    ("written", "raised"), [('{"a": "b}\\"', '"'), ('{"a": "b"', "}],"), ('["[", 1', "}],"), ("12", ""), ('"{"', "")]
)
def test_what_closes_the_open_value_gets_the_logit_of_the_end(written, raised):
    tokenizer = Tokenizer.load(Checkpoint.open(FLAN))
    tokens, logits = spell_missing_characters(tokenizer, 32128), torch.zeros(32128)
    logits[1] = 5
    ValueEnds(tokenizer, tokens, [1])([tokens[byte] for byte in written.encode()], logits)
    assert tokenizer.decode(logits.topk(int((logits > 4).sum())).indices.tolist()) == "</s>" + raised


def test_chat_and_the_routes_read_the_text_as_generate_does(with_tokenizer):
    llm, _, folder = with_tokenizer
    expected = llm.generate("Be brief.\n\nSay hello.", max_tokens=6)
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Say hello."}]
    with serving(open_core(folder)) as served:
        chat = served.client.chat.completions.create(model="m", messages=messages, max_tokens=6)
        plain = served.client.completions.create(model="m", prompt="Be brief.\n\nSay hello.", max_tokens=6)
        form = {"type": "json_schema", "json_schema": {"name": "person", "schema": PERSON}}
        shaped = served.client.chat.completions.create(model="m", messages=messages, response_format=form)
    assert chat.choices[0].message.content.strip() == plain.choices[0].text.strip() == expected.text.strip()
    assert chat.usage.prompt_tokens == plain.usage.prompt_tokens == expected.usage.prompt_tokens
    assert json.loads(shaped.choices[0].message.content).keys() == {"name", "adult"}


@pytest.mark.slow
@pytest.mark.parametrize("name", [FLAN, "google-t5/t5-small"])
def test_real_checkpoints(name):
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name)
    text = "translate English to German: The house is wonderful."
    with LLM(name) as llm:
        assert llm.chat(text).text.startswith("Das Haus ist ")
        if name == FLAN:
            assert (
                llm.chat("Is 'It was awful' positive or negative?", choices=["positive", "negative"]).text == "negative"
            )
            assert llm.generate("Anna is 34 years old. How old is she?", schema=int).parsed == 34
    with load(name) as engine:
        prompt = engine.tokenizer.encode(text + " We have lived there for many years." * 25, add_special_tokens=True)
        assert_like_transformers(model, prompt, sample(engine, prompt, temperature=0, max_tokens=140).wait())


def test_int8_stays_close(tiny):
    with load(tiny[1]) as exact, load(tiny[1], quantization="int8", kv_dtype="int8") as rounded:
        expected, found = (ask(engine, prompts(30)[0], max_tokens=1, logprobs=1) for engine in (exact, rounded))
    assert found.logprobs[0].logprob == pytest.approx(expected.logprobs[0].logprob, abs=0.2)


def test_step_tokens_grows_only_if_it_was_not_given(tmp_path):
    save(tmp_path, "t5")
    with LLM(tmp_path, max_context=1024) as llm:
        assert llm.generate(prompts(700)[0], max_tokens=1, ignore_eos=True).token_ids
    with pytest.raises(ModelError, match="step_tokens must be at least 1024"):
        LLM(tmp_path, max_context=1024, step_tokens=512)
