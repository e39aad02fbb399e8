"""From the engine's outputs to a reply, wherever the reader happens to wake."""

from functools import partial

import pytest

from treadle.cores.chat.decoding import OutputDecoder
from treadle.intake import chat_request
from treadle.types.reply import Reply, ReplyBuilder
from treadle_engine.request import EngineOutput, EngineRequest
from treadle_parsers import Parser, get_format
from treadle_types.events import ToolCall
from treadle_types.grammar import Free


def decode(format, text, batch, doubts=(), **options):
    """The reply and its events, when each character is a token and the reader takes `batch` of them at a time."""
    request = chat_request("x", **options)
    parser = partial(Parser, format, request.tools, structured=request.shape is not None)
    decoder = OutputDecoder(EngineRequest([1], grammar=Free()), None, parser, markers=get_format(format).markers)
    outputs = [
        EngineOutput(0, [at], letter, certainty=[(at + 1, 0.5 if at in doubts else 1.0)])
        for at, letter in enumerate(text)
    ]
    outputs.append(EngineOutput(0, finish_reason="stop"))
    draft, events = ReplyBuilder(), []
    for start in range(0, len(outputs), batch):
        for update in decoder.translate(outputs[start : start + batch]):
            draft.add(update)
            events += update.events
    return Reply(request, draft), events


@pytest.mark.parametrize("batch", [1, 2, 7, 1000])
def test_the_reply_is_the_same_for_every_split_and_arguments_are_exact(batch):
    def edit(code: str, line: int): ...

    call = "<function=edit>\n<parameter=code>\n  007 \n</parameter>\n<parameter=line>\n7\n</parameter>\n</function>"
    text = f"<think>\nHm.\n</think>\n\nIf a <tool then:\n<tool_call>\n{call}\n</tool_call>"
    reply, events = decode("qwen3_coder", text, batch, tools=[edit])
    assert (reply.reasoning, reply.text, reply.finish_reason) == ("Hm.", "If a <tool then:", "tool_calls")
    assert reply.tool_calls == [ToolCall("edit", {"code": "  007 ", "line": 7})]
    assert reply.token_ids == list(range(len(text)))
    assert batch > 2 or sum(event.type == "tool_call_delta" for event in events) > 3


@pytest.mark.parametrize(
    ("format", "before", "after"),
    [("qwen3", "<think>\nMaybe a.\n</think>\n\n", ""), ("hunyuan_a13b", "<answer>\n", "\n</answer>")],
)
def test_confidence_comes_from_the_answers_own_tokens(format, before, after):
    reply, _ = decode(format, f"{before}a{after}", 3, doubts=range(len(before) + 1), choices=["a", "b"])
    assert (reply.parsed, reply.confidence) == ("a", {"": 0.5})
