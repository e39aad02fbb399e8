"""The engine's controls, as the SDK offers them."""

import json

import numpy as np
import pytest
import torch

from tests.tiny import tiny_checkpoint
from treadle import LLM
from treadle.cores.chat.planning import _truncated
from treadle.cores.chat.tool_schemas import enforceable_tools
from treadle.intake import chat_request, text_request
from treadle.intake.sampling import read_sampling
from treadle.render.prompt import Prompt, PromptMedia
from treadle.structured.validation import json_reader
from treadle_types.errors import ContextLengthError, RequestError, ServerError

GREEDY = {"temperature": 0, "max_tokens": 6}
IDS = list(range(300, 340))


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    reference = tiny_checkpoint(folder, tokenizer=True, num_hidden_layers=1)
    with LLM(folder, dtype="float32", max_context=64) as llm:
        yield llm, reference


@pytest.fixture
def llm(tiny):
    return tiny[0]


def test_embeddings_stand_for_a_prompt_in_each_usual_form(tiny):
    llm, rows = tiny[0], tiny[1].get_input_embeddings()(torch.tensor(IDS))
    expected = llm.generate(IDS, **GREEDY).token_ids
    for prompt in (rows, rows.detach().double().numpy(), rows.tolist()):
        assert llm.generate(prompt, **GREEDY).token_ids == expected
    cut = llm.generate(rows, truncate_prompt_tokens=9, **GREEDY)
    assert cut.token_ids == llm.generate(IDS[-9:], **GREEDY).token_ids
    for bad in (rows[None], rows[:, :5], rows[:0], rows * torch.nan, [[1.0], [1.0, 2.0]], np.ones((2, 96), int)):
        with pytest.raises(RequestError):
            llm.generate(bad, **GREEDY)


def test_truncation_keeps_the_end(llm):
    assert llm.generate(IDS * 3, truncate_prompt_tokens=-1, **GREEDY).usage.prompt_tokens == 58
    assert llm.chat("word " * 500, truncate_prompt_tokens=20, **GREEDY).usage.prompt_tokens == 20
    assert llm.generate(IDS, truncate_prompt_tokens=50, **GREEDY).usage.prompt_tokens == 40
    with pytest.raises(ContextLengthError, match="max_tokens"):
        llm.generate(IDS, truncate_prompt_tokens=-1, max_tokens=64)


def test_truncation_keeps_media_whole():
    prompt = Prompt(IDS, [PromptMedia("a", range(2, 6), dict), PromptMedia("b", range(30, 34), dict)])
    assert [(item.key, item.positions) for item in _truncated(12, prompt).media] == [("b", [2, 3, 4, 5])]
    with pytest.raises(RequestError, match="cut a media item"):
        _truncated(8, prompt)


def test_beam_search_gives_the_best_first(llm):
    reply = llm.generate(IDS, beam_width=4, n=3, max_tokens=6, logprobs=True, ignore_eos=True)
    totals = [sum(entry.logprob for entry in choice.logprobs) for choice in reply.choices]
    assert len(set(totals)) == 3 and totals == sorted(totals, reverse=True)


def test_a_sleeping_model_refuses_until_it_is_woken(llm):
    expected = llm.chat("Hi", choices=["yes", "no"]).text
    llm.sleep()
    with pytest.raises(ServerError, match="asleep"):
        llm.chat("Hi")
    llm.wake()
    assert llm.chat("Hi", choices=["yes", "no"]).text == expected


@pytest.mark.parametrize(
    "options",
    [
        {"beam_width": 0},
        {"beam_width": 2, "n": 3},
        {"beam_width": 2, "temperature": 0.7},
        {"beam_width": 2, "typical_p": 0.7},
        {"length_penalty": 2},
        {"priority": 1.5},
        {"adapter": ""},
        {"adapter": 3},
        {"truncate_prompt_tokens": 0},
        {"input_processors": "name"},
        {"output_processors": {"name": {"argument": object()}}},
    ],
)
def test_bad_controls_are_refused_by_name(options):
    with pytest.raises(RequestError, match=next(iter(options))):
        text_request("Hi", **options)


def test_checked_options_can_be_checked_again():
    sampling = chat_request("Hi", beam_width=2, top_k=-1, adapter="a", input_processors=["b"], priority=-3).sampling
    assert read_sampling(sampling) == sampling


def test_the_environment_moves_the_limits(llm, monkeypatch):
    monkeypatch.setenv("TREADLE_MAX_STOPS", "70")
    monkeypatch.setenv("TREADLE_MAX_CHOICES", "2")
    assert llm.generate(IDS, stop=[f"#{number}#" for number in range(70)], **GREEDY).token_ids
    with pytest.raises(RequestError, match="from 1 to 2"):
        llm.generate(IDS, n=3)


def test_tools_that_compile_too_slowly_share_one_time_limit(monkeypatch):
    monkeypatch.setenv("TREADLE_GRAMMAR_SECONDS", "0.2")
    slow = {"patternProperties": {f"(a|b)*a(a|b){{{n}}}": {"type": "integer"} for n in range(10, 30)}}
    tools = [{"function": {"name": f"f{n}", "parameters": slow | {"title": str(n)}}} for n in range(40)]
    quick = {"function": {"name": "quick", "parameters": {"type": "object"}}}
    assert enforceable_tools([quick]) == [quick]
    *others, last = enforceable_tools([*tools, quick])
    assert last == quick and not any("patternProperties" in tool["function"]["parameters"] for tool in others)
    monkeypatch.setattr("treadle.cores.chat.tool_schemas.json_reader", lambda text: None)
    # Only the first had the time to show itself slow, so only that is remembered.
    assert enforceable_tools(tools)[1:] == tools[1:] and enforceable_tools(tools[:1]) != tools[:1]


def test_references_that_double_the_work_cannot_hang_validation(monkeypatch):
    monkeypatch.setenv("TREADLE_GRAMMAR_SECONDS", "1")
    levels = {f"a{n}": {"allOf": [{"$ref": f"#/$defs/a{n + 1}"}] * 2} for n in range(25)}
    read = json_reader(json.dumps({"$ref": "#/$defs/a0", "$defs": levels | {"a25": {"type": "integer"}}}))
    with pytest.raises(ValueError, match="too slow"):
        read("1")
