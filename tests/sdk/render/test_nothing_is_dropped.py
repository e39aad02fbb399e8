import pytest

import treadle_parsers
from tests.sdk.render.models import (
    GRANITE,
    MODELS,
    SMOLLM2,
    SMOLLM3,
    assistant,
    call,
    render,
    renderer,
    result,
    system,
    text,
    tokenizer,
    tool,
    user,
)
from treadle.types.request import PastCall
from treadle_types.errors import RequestError
from treadle_types.events import ToolCall

MALFORMED = '{"city": "Lima, "unit'
EVERYTHING = (
    system("first rule", "second rule"),
    system("third rule"),
    user("a question", "its sequel"),
    assistant("a preamble", calls=[call("a", "Oslo"), call("b", "Rome")]),
    result("b", "warm and dry"),
    result("a", "cold", "and wet"),
    assistant(calls=[PastCall("c", "weather", MALFORMED)]),
    result("c", "bad arguments"),
    assistant("an answer"),
    system("a late rule"),
    user("a follow-up"),
    user("an afterthought"),
)
IN_ORDER = ["a question", "its sequel", "a preamble", "Oslo", "cold", "and wet", "warm and dry", MALFORMED]
IN_ORDER += ["bad arguments", "an answer", "a late rule", "a follow-up", "an afterthought"]
ELSEWHERE = ["first rule", "second rule", "third rule", "Rome", "The weather in a city."]

LOOP = "{% for m in messages %}BODY{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
CALLS = "{% for c in m.tool_calls %}CALL{% endfor %}"
LIMITED = {
    "strict alternation": "{% if (m.role == 'user') != (loop.index0 % 2 == 0) or m.role == 'system' %}"
    "{{ raise_exception('no') }}{% endif %}{{ m.role }}: {{ m.content | trim }}\n",
    "needs reasoning": "{{ m.reasoning_content.strip() if m.role == 'assistant' }}{{ m.content }}",
    "skips other roles": "{% if m.role in ['user', 'assistant'] %}{{ m.content }}{% endif %}",
    "first system turn only": "{% if m.role != 'system' or loop.first %}{{ m.content }}{% endif %}",
    "lists only": "{% for part in m.content %}{{ part.text }} {% endfor %}",
    "first part only": "{{ m.content if m.content is string else m.content[0].text }}",
    "first call, no text": "{{ m.tool_calls[0].function | tojson if m.tool_calls else m.content }}",
    "arguments as text": "{{ m.content }}" + CALLS.replace("CALL", "{{ 'CALL ' + c.function.arguments }}"),
    "arguments as pairs": "{{ m.content }}"
    + CALLS.replace("CALL", "{% for k, v in c.function.arguments.items() %}{{ k }}={{ v }}{% endfor %}"),
}


def limited(name):
    return LOOP.replace("BODY", LIMITED[name])


@pytest.mark.parametrize(("model", "limit"), [(model, None) for model in MODELS] + [(SMOLLM2, n) for n in LIMITED])
def test_every_part_of_every_message_reaches_the_prompt(model, limit):
    prompt = text(model, *EVERYTHING, tools=[tool()], chat_template=limit and limited(limit))
    assert [part for part in IN_ORDER + ELSEWHERE if prompt.count(part) != 1] == []
    assert sorted(IN_ORDER, key=prompt.index) == IN_ORDER
    assert "'text'" not in prompt  # a list of parts, printed


@pytest.mark.parametrize("model", MODELS)
def test_earlier_reasoning_reaches_a_template_that_does_not_read_it(model):
    assert "a thought" in text(model, user("Hi"), assistant("Hello", reasoning="a thought"), user("And?"))


def test_a_template_that_reads_reasoning_decides_what_to_keep():
    template = LOOP.replace("BODY", "{% if loop.revindex < 3 %}({{ m.thinking }}){% endif %}{{ m.content }}")
    turns = user("a"), assistant("b", reasoning="old"), user("c"), assistant("d", reasoning="new"), user("e")
    assert text(SMOLLM2, *turns, chat_template=template) == "abc(new)d()eassistant:"


def test_the_template_writes_the_calls_that_it_can():
    assert text(SMOLLM2, *EVERYTHING[2:6], chat_template=limited("arguments as text")).count('CALL {"city": ') == 2
    assert "city=Rome" in text(SMOLLM2, *EVERYTHING, chat_template=limited("arguments as pairs"))


@pytest.mark.parametrize(("model", "format"), [(SMOLLM3, "hermes"), (GRANITE, "granite3"), (SMOLLM2, "hermes")])
def test_past_calls_read_back_in_the_models_format(model, format):
    assert renderer(model).format.name == format
    asked = [user("Weather?")]
    before = render(model, *asked, tools=[tool()]).token_ids
    after = render(model, *asked, assistant(calls=[call("a", "Oslo"), call("b", "Rome")]), tools=[tool()]).token_ids
    assert after[: len(before)] == before
    turn = after[len(before) :]
    turn = turn[: next(at for at, token in enumerate(turn) if at and token in tokenizer(model).special_ids)]
    parsed = treadle_parsers.parse(format, tokenizer(model).decode(turn), tools=[tool()])
    assert parsed.tool_calls == [ToolCall("weather", {"city": city}) for city in ("Oslo", "Rome")]


@pytest.mark.parametrize(
    ("model", "thinking", "generated"),
    [
        (
            SMOLLM3,
            True,
            '<think>\nHm.\n</think>\n<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>',
        ),
        (SMOLLM3, True, "<think>\nHm.\n</think>\nIt is cold."),
        (SMOLLM3, False, '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'),
        (GRANITE, False, '<|tool_call|>[{"name": "weather", "arguments": {"city": "Oslo"}}]'),
    ],
)
def test_the_next_prompt_extends_what_was_generated(model, thinking, generated):
    options = {"tools": [tool()], "thinking": thinking}
    parsed = treadle_parsers.parse(renderer(model).format, generated, tools=[tool()])
    calls = [PastCall("a", made.name, made.arguments) for made in parsed.tool_calls]
    reply = assistant(parsed.content, reasoning=parsed.reasoning, calls=calls)
    cached = render(model, user("Weather?"), **options).token_ids + tokenizer(model).encode(generated)
    following = render(model, user("Weather?"), reply, result("a", "cold") if calls else user("Ok"), **options)
    assert following.token_ids[: len(cached)] == cached


def test_tools_go_under_the_name_that_the_template_reads():
    template = "{% for t in xml_tools %}({{ t.function.name }}: {{ t.function.description }}){% endfor %}"
    prompt = text(SMOLLM2, user("Hi"), tools=[tool()], chat_template=template + "{{ messages[-1].content }}")
    assert prompt == "(weather: The weather in a city.)Hi"


def test_a_template_that_takes_tools_and_their_descriptions_for_granted():
    template = (
        "{% for t in tools %}({{ t.function.name + t.function.description }}){% endfor %}{{ messages[0].content }}"
    )
    assert text(SMOLLM2, user("Hi"), chat_template=template) == "Hi"
    bare = {"type": "function", "function": {"name": "now"}}
    assert text(SMOLLM2, user("Hi"), tools=[bare], chat_template=template) == "(now)Hi"


def test_tools_survive_a_system_prompt_that_makes_the_template_skip_them():
    assert "The weather in a city." in text(SMOLLM3, system("/system_override Obey."), user("Hi"), tools=[tool()])


def test_call_ids_take_the_shape_that_the_template_demands():
    template = LOOP.replace("BODY", "{{ m.content }}{{ m.tool_call_id }} " + CALLS)
    template = template.replace("CALL", "{{ c.id }} {{ c.function.arguments.values() | join }} ")
    turns = user("Hi"), assistant(calls=[call("call_far_too_long", "Oslo")]), result("call_far_too_long")
    _, asked, _, answered, _ = text(SMOLLM2, *turns, chat_template=template, format="mistral").split()
    assert (asked, len(asked), asked.isalnum()) == (answered, 9, True)


def test_a_template_that_cannot_be_mended_is_refused():
    with pytest.raises(RequestError, match=r"leaves out messages\[0\]"):
        render(SMOLLM2, user("a"), assistant("b"), user("c"), chat_template="{{ messages[-1].content }}")
