import pytest

from tests.sdk.render.models import GRANITE, SMOLLM2, SMOLLM3, assistant, render, system, text, user
from treadle_types.errors import RequestError

HI = user("Hi")
OFF = {"enable_thinking": False}


def template(ending):
    return "{% for m in messages %}{{ m.content }}{% endfor %}{% if add_generation_prompt %}" + ending + "{% endif %}"


def state(model, *turns, **fields):
    prompt = render(model, *turns or [HI], **fields)
    return prompt.thinking, prompt.starts_in_reasoning


def test_smollm3():
    assert state(SMOLLM3) == state(SMOLLM3, thinking=True) == (True, False)
    for off in ({"thinking": False}, {"template_kwargs": OFF}, {"reasoning_effort": "none"}):
        assert state(SMOLLM3, **off) == (False, False)
        assert text(SMOLLM3, HI, **off).endswith("<think>\n\n</think>\n")


def test_a_flag_in_the_system_prompt_counts_unless_thinking_is_given():
    assert state(SMOLLM3, system("/no_think"), HI) == (False, False)
    assert state(SMOLLM3, system("/no_think"), HI, thinking=True) == (True, False)
    prompt = text(SMOLLM3, system("Read docs/thinking.md"), HI, thinking=False)
    assert "docs/thinking.md" in prompt
    assert prompt.endswith("</think>\n")


@pytest.mark.parametrize("model", [SMOLLM2, GRANITE])
def test_a_model_that_never_thinks(model):
    assert state(model) == (False, False)
    for off in ({"thinking": False}, {"template_kwargs": OFF}, {"reasoning_effort": "none"}):
        assert render(model, HI, **off) == render(model, HI)
    with pytest.raises(RequestError, match="does not think, so thinking"):
        render(model, HI, thinking=True)
    with pytest.raises(RequestError, match="enable_thinking"):
        render(model, HI, template_kwargs={"enable_thinking": True})
    with pytest.raises(RequestError, match="reasoning_effort"):
        render(model, HI, reasoning_effort="high")


@pytest.mark.parametrize(
    ("condition", "by_default"),
    [
        ("thinking", False),
        ("not disable_reasoning", True),
        ("thinking_mode != 'disabled'", True),
        ("thinking_budget != 0", True),
        ("reasoning_effort | default('no_think') != 'no_think'", False),
    ],
)
def test_other_templates_switches(condition, by_default):
    source = template("{{ '<think>\n' if " + condition + " else '<think></think>' }}")
    assert state(SMOLLM3, chat_template=source) == (by_default, by_default)
    assert state(SMOLLM3, chat_template=source, thinking=True) == (True, True)
    assert state(SMOLLM3, chat_template=source, thinking=False) == (False, False)
    assert state(SMOLLM3, chat_template=source, template_kwargs=OFF) == (False, False)


def test_a_block_that_is_always_opened_is_closed_to_switch_it_off():
    source = template("<think>")
    assert state(SMOLLM3, chat_template=source) == (True, True)
    assert text(SMOLLM3, HI, chat_template=source, thinking=False) == "Hi<think>\n</think>\n\n"


def test_a_model_with_an_effort_and_no_switch():
    source = template(" effort={{ reasoning_effort }}")
    assert text(SMOLLM3, HI, chat_template=source, reasoning_effort="low") == "Hi effort=low"
    assert state(SMOLLM3, chat_template=source, template_kwargs=OFF) == (True, False)
    with pytest.raises(RequestError, match="always thinks"):
        render(SMOLLM3, HI, chat_template=source, thinking=False)


CUTS_REASONING = "{% for m in messages %}[{{ m.content.split('</think>')[-1] | trim }}]{% endfor %}"


def test_a_template_that_only_cuts_reasoning_off_is_of_a_model_that_opens_its_own():
    """As DeepSeek-R1's first template does."""
    assert state(SMOLLM3, chat_template=CUTS_REASONING) == (True, False)
    assert state(SMOLLM3, chat_template=CUTS_REASONING, thinking=True) == (True, False)
    assert text(SMOLLM3, HI, chat_template=CUTS_REASONING, thinking=False) == "[Hi]<think>\n\n</think>\n\n"


@pytest.mark.parametrize("past", [assistant("So", reasoning="Hm."), assistant("<think>Hm.</think>So")])
def test_past_reasoning_that_a_template_cuts_off_stays_out(past):
    assert text(SMOLLM3, HI, past, HI, chat_template=CUTS_REASONING) == "[Hi][So][Hi]"


def test_a_prompt_that_ends_in_the_closer_alone_has_no_reasoning():
    always = template("</think>")
    assert state(SMOLLM3, chat_template=always) == (False, False)
    assert text(SMOLLM3, HI, chat_template=always, thinking=False) == "Hi</think>"
    with pytest.raises(RequestError, match="does not think"):
        render(SMOLLM3, HI, chat_template=always, thinking=True)
    flagged = template("{{ '</think>' if '/no_think' in messages[0].content else '<think>' }}")
    assert state(SMOLLM3, user("/no_think"), chat_template=flagged) == (False, False)
    assert text(SMOLLM3, user("/no_think"), chat_template=flagged).count("</think>") == 1


def test_a_users_closer_does_not_end_reasoning():
    source = "{{ messages[0].content }}{# <think> #}"
    assert state(SMOLLM3, user("</think>"), chat_template=source) == (True, False)


# Qwen3.8's levels, which it checks only while it thinks.
THREE_LEVELS = (
    "{% if enable_thinking is false %}<think></think>{% else %}{% set level = reasoning_effort or 'xhigh' %}"
    "{{ ' ' ~ level if level in ['low', 'medium', 'xhigh'] else raise_exception('no such level') }}{% endif %}"
)


@pytest.mark.parametrize(
    ("ending", "expected"),
    [
        (THREE_LEVELS, "low low medium xhigh xhigh xhigh"),
        ("{{ ' ' ~ ('high' if reasoning_effort == 'high' else 'max') }}", "high high high high max max"),
        (
            "{{ ' ' ~ (reasoning_effort if reasoning_effort in ['low', 'high'] else 'no_think') }}",
            "low low high high high high",
        ),
        ("{{ ' brief' if reasoning_effort == 'low' else ' usual' }}", "usual brief usual usual usual usual"),
        (" {{ reasoning_effort | default('medium') }}", "minimal low medium high xhigh max"),
    ],
    ids=["rejects others", "has a named default", "stops thinking for others", "has a default", "prints any"],
)
def test_an_effort_becomes_the_nearest_that_the_template_has(ending, expected):
    efforts = ("minimal", "low", "medium", "high", "xhigh", "max")
    prompts = [text(SMOLLM3, HI, chat_template=template(ending), reasoning_effort=effort) for effort in efforts]
    assert prompts == [f"Hi {level}" for level in expected.split()]


def test_an_effort_among_the_templates_arguments_is_not_changed():
    with pytest.raises(RequestError, match="no such level"):
        render(SMOLLM3, HI, chat_template=template(THREE_LEVELS), template_kwargs={"reasoning_effort": "high"})


def test_enable_thinking_reaches_a_template_that_has_another_use_for_it():
    source = template("{{ enable_thinking if messages | length > 1 }}")
    assert text(SMOLLM2, HI, HI, chat_template=source, template_kwargs={"enable_thinking": True}) == "HiHiTrue"


def test_contradictions_are_refused():
    with pytest.raises(RequestError, match="thinking and enable_thinking disagree"):
        render(SMOLLM3, HI, thinking=True, template_kwargs=OFF)


def test_a_users_tag_does_not_open_reasoning():
    assert state(SMOLLM3, user("<think>"), chat_template=template("")) == (False, False)


@pytest.mark.parametrize("final", [assistant(reasoning="First,"), assistant("<think>\nFirst,")])
def test_continuing_unfinished_reasoning(final):
    assert state(SMOLLM3, HI, final, continue_final_message=True) == (True, True)
    assert text(SMOLLM3, HI, final, continue_final_message=True) == text(SMOLLM3, HI) + "<think>\nFirst,"


def test_continuing_an_answer():
    assert state(SMOLLM3, HI, assistant("So", reasoning="Hm."), continue_final_message=True) == (False, False)
