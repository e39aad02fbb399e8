"""The whole local pipeline, on random weights. Such a model writes noise, so whatever is well-formed was enforced."""

import json
import shutil
import time
from pathlib import Path
from typing import Literal

import pytest
from pydantic import BaseModel

from tests.tiny import tiny_checkpoint
from treadle import LLM, ContextLengthError, ModelError, OutputError, RequestError, SchemaError, ServerError

# ChatML with a reasoning block that the prompt opens, and tools left to the format.
THINKING_TEMPLATE = """\
{%- for message in messages %}<|im_start|>{{ message.role }}
{{ message.content }}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% if enable_thinking is false %}<think>

</think>

{% else %}<think>
{% endif %}{% endif %}"""


class Verdict(BaseModel):
    colour: Literal["red", "green"]
    sure: bool


def paint(colour: Literal["red", "green"]): ...


def wait(forever: bool): ...


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tiny_checkpoint(folder, tokenizer=True, num_hidden_layers=1, max_position_embeddings=2048)
    return folder


@pytest.fixture(scope="module")
def llm(folder):
    with LLM(folder) as llm:
        yield llm


@pytest.fixture(scope="module")
def thinker(folder):
    with LLM(folder, chat_template=THINKING_TEMPLATE, format="qwen3") as llm:
        yield llm


def engine_of(llm):
    return llm._session._core.result().engine


@pytest.mark.parametrize("thinking", [False, 6])
@pytest.mark.parametrize("schema", [None, Verdict])
@pytest.mark.parametrize("tool_choice", [None, "none", "required", "wait"])
def test_thinking_tools_and_a_schema_work_in_any_combination(thinker, thinking, schema, tool_choice):
    tools = {"tools": [paint, wait], "tool_choice": tool_choice, "parallel_tool_calls": False} if tool_choice else {}
    must_call = tool_choice in ("required", "wait")
    options = {"schema": schema, "thinking": thinking, "seed": 1, "max_tokens": 150 if schema or must_call else 20}
    reply = thinker.chat("Go.", **options, **tools)
    assert bool(reply.reasoning) == bool(thinking) and "think>" not in reply.reasoning + reply.text
    if must_call:
        (call,) = reply.tool_calls
        assert reply.finish_reason == "tool_calls" and call.id and tool_choice in ("required", call.name)
        assert call.arguments in [{"colour": "red"}, {"colour": "green"}, {"forever": True}, {"forever": False}]
    elif schema:
        assert isinstance(reply.parsed, Verdict) and not reply.reasoning.startswith("{")
        assert reply.confidence.keys() == {"/colour", "/sure"} and all(0 < p < 1 for p in reply.confidence.values())
    else:
        assert reply.text and not reply.tool_calls

    streamed = thinker.stream("Go.", **options, **tools)
    text = "".join(event.text for event in streamed if event.type == "text")
    assert (text, streamed.reply.reasoning, streamed.reply.tool_calls) == (
        reply.text,
        reply.reasoning,
        reply.tool_calls,
    )


@pytest.mark.parametrize(("bias", "finish_reason"), [(100, "stop"), (-100, "tool_calls")])
def test_with_a_schema_and_tools_the_model_may_do_either(llm, bias, finish_reason):
    added = engine_of(llm).tokenizer
    openers = {token: bias for token in range(49152) if added.token_bytes(token).lstrip().startswith(b"{")}
    reply = llm.chat("Go.", schema=Verdict, tools=[paint], parallel_tool_calls=False, logit_bias=openers)
    assert reply.finish_reason == finish_reason


@pytest.mark.parametrize("options", [{}, {"reasoning_effort": "high"}, {"thinking": 5000}])
def test_thinking_cannot_use_up_the_limit(thinker, options):
    reply = thinker.chat("Go.", schema=Verdict, max_tokens=80, seed=0, **options)
    assert reply.reasoning and isinstance(reply.parsed, Verdict)


def test_a_budget_counts_tokens(thinker):
    ids = thinker.chat("Go.", thinking=12, max_tokens=20, temperature=0).token_ids
    assert engine_of(thinker).tokenizer.decode(ids[12:]).lstrip().startswith("</think>")


def test_a_model_that_cannot_think_says_so(llm):
    with pytest.raises(RequestError, match="think"):
        llm.chat("Go.", thinking=True, max_tokens=1)


@pytest.mark.parametrize(
    ("options", "allowed"),
    [
        ({"choices": ["yes", "no"]}, {"yes", "no"}),
        ({"regex": "[ab]c"}, {"ac", "bc"}),
        ({"regex": " a\n"}, {" a\n"}),
        ({"grammar": 'root ::= "x" ("1" | "2")'}, {"x1", "x2"}),
        ({"grammar": 'start: "x" DIGIT\nDIGIT: "1" | "2"'}, {"x1", "x2"}),
        ({"grammar": {"type": "structural_tag", "format": {"type": "const_string", "value": "<a>"}}}, {"<a>"}),
        ({"schema": bool}, {True, False}),
    ],
)
def test_every_kind_of_shape(llm, options, allowed):
    for call in (llm.chat, llm.generate):
        assert {choice.parsed for choice in call("Go.", n=3, temperature=1, seed=0, **options).choices} <= allowed


def test_confidence_is_the_probability_among_what_was_allowed(llm):
    reply = llm.generate("Go.", choices=["a", "b"], n=24, temperature=5, seed=0)
    chances = {choice.text: choice.confidence[""] for choice in reply.choices}
    assert chances.keys() == {"a", "b"} and sum(chances.values()) == pytest.approx(1, abs=0.01)


def test_a_stop_string_cannot_pass_off_half_an_answer(llm):
    with pytest.raises(OutputError, match="pattern"):
        _ = llm.chat("Go.", regex="ab-cd", stop="-", retries=0).parsed
    with pytest.raises(OutputError, match="tool_choice"):
        llm.chat("Go.", tools=[paint], tool_choice="required", stop="colour")


def test_a_tool_whose_schema_is_unusable_fails_only_if_it_is_strict(llm):
    function = {"name": "odd", "parameters": {"type": "object", "properties": {"a": {"$ref": "#/nowhere"}}}}
    assert llm.chat("Go.", tools=[{"function": function}], max_tokens=2).token_ids
    rest = {"properties": {"a": {"enum": [7], "$ref": "#/nowhere"}}, "required": ["a"], "additionalProperties": False}
    reply = llm.chat("Go.", tools=[{"function": {"name": "odd", "parameters": rest}}], tool_choice="odd", max_tokens=99)
    assert reply.tool_calls[0].arguments == {"a": 7}
    with pytest.raises(SchemaError):
        llm.chat("Go.", tools=[{"function": function | {"strict": True}}], max_tokens=2)


def test_defaults_come_from_the_checkpoint_then_openai_and_constrained_output_is_greedy(llm, folder, tmp_path):
    def varies(model, **options):
        return len({tuple(choice.token_ids) for choice in model.chat("Go.", n=4, max_tokens=6, **options).choices}) > 1

    assert varies(llm) and not varies(llm, regex="[a-z ]{60}") and varies(llm, regex="[a-z ]{60}", temperature=1)
    shutil.copytree(folder, tmp_path / "model")
    (tmp_path / "model" / "generation_config.json").write_text(json.dumps({"top_k": 1, "max_new_tokens": 2}))
    with LLM(tmp_path / "model", max_context=64) as narrow:
        assert not varies(narrow) and varies(narrow, top_k=0)
        usage = narrow.chat("Go.", ignore_eos=True).usage
        assert usage.prompt_tokens + usage.completion_tokens == 64
    (tmp_path / "model" / "generation_config.json").write_text(json.dumps({"typical_p": 1e-9}))
    with LLM(tmp_path / "model", max_context=64) as narrow:
        assert not varies(narrow) and varies(narrow, typical_p=1)


def test_logprobs_agree_with_scoring_the_same_tokens(llm):
    prompt = [5, 6, 7]
    reply = llm.generate(prompt, max_tokens=5, temperature=0, logprobs=True, top_logprobs=3)
    scored = llm.generate(prompt + reply.token_ids, max_tokens=1, prompt_logprobs=True).prompt_logprobs
    assert len(scored) == 7 and scored[2:] == pytest.approx([entry.logprob for entry in reply.logprobs], abs=0.01)
    assert "".join(entry.token for entry in reply.logprobs) == reply.text
    assert all(len(entry.top) == 3 and entry.top[0].token == entry.token for entry in reply.logprobs)


def test_bad_inputs_fail_alone(llm, tmp_path):
    results = list(llm.map(["a", "word " * 3000, [tmp_path / "gone.png"], "b"], max_tokens=2))
    assert [type(result).__name__ for result in results] == ["Reply", "ContextLengthError", "MediaError", "Reply"]
    with pytest.raises(ContextLengthError, match="2048"):
        llm.generate("word " * 200_000)
    with pytest.raises(RequestError):
        llm.generate([10**6])


def test_leaving_a_stream_frees_the_engine(llm):
    before = engine_of(llm).stats.generated_tokens
    with llm.stream("Go.", n=8, ignore_eos=True) as stream:
        next(stream)
    deadline = time.monotonic() + 30
    while engine_of(llm).stats.requests and time.monotonic() < deadline:
        time.sleep(0.01)
    stats = engine_of(llm).stats
    assert stats.pages_free == stats.pages and stats.generated_tokens - before < 8 * 1000


def test_closing_ends_the_calls_under_way(folder):
    llm = LLM(folder)
    stream = llm.stream("Go.", n=8, ignore_eos=True)
    next(stream)
    llm.close()
    with pytest.raises(ServerError, match="closed"):
        list(stream)
    assert (llm.info.backend, llm.info.fallback) == ("native", False)


def test_a_checkpoint_knows_its_model(llm, folder, tmp_path):
    def requests_made(model):
        before = engine_of(model).stats.generated_tokens
        list(model.map(["a"], max_tokens=2, checkpoint=tmp_path / "job"))
        return engine_of(model).stats.generated_tokens > before

    with LLM(folder) as same, LLM(folder, quantization="int8") as other:
        assert [requests_made(model) for model in (llm, same, other)] == [True, False, True]


def test_a_template_of_the_checkpoint_is_chosen_by_name(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "model")
    (copy / "additional_chat_templates").mkdir()
    (copy / "additional_chat_templates/bare.jinja").write_text("{{ messages[0].content }}")
    with LLM(copy, chat_template=Path("bare")) as llm:  # as the command gives it
        assert llm.chat("Hello", max_tokens=1).usage.prompt_tokens == 1


def test_a_template_file_and_a_model_with_no_tokenizer(folder, tmp_path):
    (tmp_path / "bare.jinja").write_text("{% for message in messages %}{{ message.content }}{% endfor %}")
    with LLM(folder, chat_template=tmp_path / "bare.jinja") as llm:
        assert llm.chat("Hello", max_tokens=1).usage.prompt_tokens == 1
    with pytest.raises(ModelError, match="chat_template"):
        LLM(folder, chat_template="missing.jinja")
    tiny_checkpoint(tmp_path / "ids")
    with LLM(tmp_path / "ids") as llm:
        assert len(llm.generate([3, 4], max_tokens=3, ignore_eos=True, logprobs=True).logprobs) == 3
        with pytest.raises(ModelError, match="no tokenizer"):
            llm.generate("text")


def test_a_model_that_loves_whitespace_and_digits_still_finishes(llm):
    tokenizer = engine_of(llm).tokenizer
    bias = {tokenizer.encode(text)[0]: 100 for text in (" ", "\n", "\t", "7")}
    assert "7777" in str(llm.chat("Go.", schema=tuple[int, float], logit_bias=bias, max_tokens=300).parsed)


def test_a_model_that_may_not_call_is_not_told_to(llm):
    def length(**options):
        return llm.chat("Go.", max_tokens=1, **options).usage.prompt_tokens

    assert length() == length(tools=[paint], tool_choice="none") < length(tools=[paint])
