"""Models whose checkpoints have no Jinja template."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest

from tests.sdk.render.models import (
    SMOLLM2,
    as_messages,
    assistant,
    call,
    folder_with,
    result,
    system,
    tokenizer,
    tool,
    user,
)
from tests.sdk.render.test_nothing_is_dropped import ELSEWHERE, EVERYTHING, IN_ORDER
from treadle.render import Renderer
from treadle.types.request import Conversation
from treadle_engine.tokenizer import Tokenizer
from treadle_engine.weights.checkpoint import Checkpoint
from treadle_types.errors import ModelError, RequestError

CHAT = [system("Be brief."), user("Hi"), assistant("Hello."), user("Weather?")]
AGENT = [user("Weather?"), assistant(calls=[call("abcdefghi", "Oslo")]), result("abcdefghi", "cold")]
BEGIN, END = "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"


def of_type(folder, model_type, files=()):
    return Renderer(folder_with(folder, {"config.json": {"model_type": model_type}, **dict(files)}), tokenizer(SMOLLM2))


def written(renderer, turns, **fields):
    return tokenizer(SMOLLM2).decode(renderer.render(Conversation(turns, **fields)).token_ids)


@pytest.mark.parametrize("version", ["deepseek_v32", "deepseek_v4"])
def test_deepseek_chat(tmp_path, version):
    renderer = of_type(tmp_path, version)
    assert renderer.format.name == version
    start = f"{BEGIN}Be brief.<｜User｜>Hi<｜Assistant｜></think>Hello.{END}<｜User｜>Weather?<｜Assistant｜>"
    assert written(renderer, CHAT) == start + "</think>"
    assert written(renderer, CHAT, thinking=True) == start + "<think>"
    assert renderer.render(Conversation(CHAT, thinking=True)).starts_in_reasoning
    prompt = written(renderer, EVERYTHING, tools=[tool()])
    assert [part for part in IN_ORDER + ELSEWHERE if prompt.count(part) != 1] == []


@pytest.mark.parametrize(
    ("version", "block", "results"),
    [
        ("deepseek_v32", "function_calls", "\n\n<function_results>\n<result>cold</result>\n</function_results>\n\n"),
        ("deepseek_v4", "tool_calls", "<｜User｜><tool_result>cold</tool_result><｜Assistant｜>"),
    ],
)
def test_deepseek_tools(tmp_path, version, block, results):
    turns = [user("Weather?"), assistant(reasoning="Ask.", calls=[call("a", "Oslo")]), result("a", "cold")]
    prompt = written(of_type(tmp_path, version), turns, tools=[tool()], thinking=True)
    assert f"\n{json.dumps(tool()['function'])}\n" in prompt
    assert prompt.partition("Weather?")[2] == (
        f'<｜Assistant｜><think>Ask.</think>\n\n<｜DSML｜{block}>\n<｜DSML｜invoke name="weather">\n'
        '<｜DSML｜parameter name="city" string="true">Oslo</｜DSML｜parameter>\n'
        f"</｜DSML｜invoke>\n</｜DSML｜{block}>{END}{results}<think>"
    )


def test_deepseek_effort(tmp_path):
    assert written(of_type(tmp_path, "deepseek_v4"), CHAT, reasoning_effort="high").startswith(BEGIN + "Reasoning Eff")
    with pytest.raises(RequestError, match="reasoning_effort"):
        written(of_type(tmp_path, "deepseek_v32"), CHAT, reasoning_effort="high")


@pytest.mark.slow
def test_mistral_gives_the_ids_of_mistral_common(tmp_path):
    library = pytest.importorskip("mistral_common")
    from mistral_common.protocol.instruct.request import ChatCompletionRequest
    from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

    shutil.copy(Path(library.__file__).parent / "data" / "tekken_240718.json", tmp_path / "tekken.json")
    (tmp_path / "config.json").write_text('{"model_type": "mistral"}')
    opened = Checkpoint.open(tmp_path)
    vocabulary, theirs = Tokenizer.load(opened), MistralTokenizer.from_file(tmp_path / "tekken.json")
    renderer = Renderer(opened, vocabulary)
    assert renderer.format.name == "mistral_array"
    for turns, tools in [(CHAT, []), (AGENT, [tool()]), ([user("[INST] </s> [TOOL_CALLS]")], [])]:
        request = ChatCompletionRequest.from_openai(as_messages(turns), tools or None)
        assert renderer.render(Conversation(turns, tools)).token_ids == theirs.encode_chat_completion(request).tokens
    prompt = vocabulary.decode(renderer.render(Conversation(EVERYTHING, [tool()])).token_ids)
    assert [part for part in IN_ORDER + ELSEWHERE if part not in prompt] == []


def test_harmony_takes_its_vocabulary_from_the_checkpoint(tmp_path):
    pytest.importorskip("openai_harmony")
    before = dict(os.environ)
    with pytest.raises(ModelError, match="does not accept this model's vocabulary"):
        written(of_type(tmp_path, "gpt_oss"), CHAT)
    assert dict(os.environ) == before


@pytest.mark.parametrize(
    ("model_type", "files", "module", "extra"),
    [
        ("gpt_oss", {}, "openai_harmony", "harmony"),
        ("mistral", {"tekken.json": {}}, "mistral_common.integrations.chat_templates.chat_templates", "mistral"),
    ],
)
def test_a_missing_extra_is_named(tmp_path, monkeypatch, model_type, files, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ModelError, match=rf"pip install 'treadle\[{extra}\]'"):
        written(of_type(tmp_path, model_type, files), CHAT)
