"""Ordinary conversations give the token ids of transformers' `apply_chat_template`."""

import pytest

from tests.sdk.render.models import (
    GRANITE,
    MODELS,
    SMOLLM2,
    SMOLLM3,
    SMOLVLM,
    as_messages,
    assistant,
    reference,
    render,
    system,
    tool,
    user,
)

AWKWARD = "  if a<b and c[0]>|d|: <div>é 東京 🙂</div>\n\n\t{{ x }} \\n 'q' \"12345\"<  "
CHATS = {
    "one turn": [user("Hello!")],
    "system": [system("Be brief."), user("Why is 1234 + 5678 even?")],
    "history": [user("Hi"), assistant("Hello."), user("And?"), assistant("\nYes."), user("")],
    "awkward": [system(AWKWARD), user(AWKWARD), assistant(AWKWARD), user(AWKWARD)],
    "reasoning left in the text": [user("Hi"), assistant("<think>\nHm.\n</think>\nHello."), user("And?")],
}


def expected(model, turns, **options):
    options.setdefault("add_generation_prompt", True)
    return reference(model).apply_chat_template(as_messages(turns), return_dict=False, **options)


@pytest.mark.parametrize("chat", CHATS)
@pytest.mark.parametrize("model", MODELS)
def test_chats(model, chat):
    assert render(model, *CHATS[chat]).token_ids == expected(model, CHATS[chat])


@pytest.mark.parametrize("model", [SMOLLM3, GRANITE])
def test_tools(model):
    tools, turns = [tool(), tool("compare", AWKWARD, "a<b")], CHATS["one turn"]
    assert render(model, *turns, tools=tools).token_ids == expected(model, turns, tools=tools)


@pytest.mark.parametrize("thinking", [True, False])
def test_thinking(thinking):
    turns = CHATS["history"]
    assert render(SMOLLM3, *turns, thinking=thinking).token_ids == expected(SMOLLM3, turns, enable_thinking=thinking)


def test_template_arguments():
    arguments = {"documents": [{"text": AWKWARD}], "controls": {"citations": True}}
    turns = CHATS["one turn"]
    assert render(GRANITE, *turns, template_kwargs=arguments).token_ids == expected(GRANITE, turns, **arguments)


@pytest.mark.parametrize("start", ["The answer is", "The answer is ", "["])
@pytest.mark.parametrize("model", MODELS)
def test_continuing(model, start):
    turns = [user("Hi"), assistant(start)]
    wanted = expected(model, turns, continue_final_message=True, add_generation_prompt=False)
    assert render(model, *turns, continue_final_message=True).token_ids == wanted


def test_space_before_a_digit_follows_tokenizer_json():
    """The one known difference: transformers' GPT2Tokenizer class drops the file's rule that digits stand alone."""
    from transformers import PreTrainedTokenizerFast

    turns, faithful = [user("Steps:\n\n1. Go  2 miles")], PreTrainedTokenizerFast.from_pretrained(SMOLLM2)
    wanted = faithful.apply_chat_template(as_messages(turns), add_generation_prompt=True, return_dict=False)
    assert render(SMOLLM2, *turns).token_ids == wanted


def test_a_list_of_parts():
    messages = [{"role": "user", "content": [{"type": "text", "text": "One, "}, {"type": "text", "text": "two."}]}]
    wanted = reference(SMOLVLM).apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    assert render(SMOLVLM, user("One, ", "two.")).token_ids == wanted


def test_what_templates_count_on():
    template = """
    {{ bos_token }}{{ strftime_now('%Y') }}{{ tools is none }}{{ documents is none }}
    {% set seen = namespace(count=0) %}
    {% for message in messages %}
        {% if loop.index > 9 %}{% break %}{% elif not message.content %}{% continue %}{% endif %}
        {% set seen.count = seen.count + 1 %}
        {% generation %}{{ message.content | trim }}{% endgeneration %}
        {{ dict(b=message.content, a=1) | tojson(indent=1, sort_keys=True) }}
        {{ [message.content] | tojson(ensure_ascii=True, separators=(',', ':')) }} {{ message.content | e | upper }}
        {{ '<|' + 'im_end' + '|>' }}{{ [message.content] | string }}
    {% endfor %}
    {{ eos_token }}{{ seen.count }}
    """
    turns = CHATS["awkward"]
    assert render(SMOLLM2, *turns, chat_template=template).token_ids == expected(SMOLLM2, turns, chat_template=template)
