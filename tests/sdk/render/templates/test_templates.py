"""Where templates come from, and what is refused."""

import json

import pytest

from tests.sdk.render.models import SMOLLM2, assistant, call, checkpoint, folder_with, render, tokenizer, tool, user
from treadle.render import Renderer
from treadle.render.escaping import ControlTokenEscaper
from treadle.render.templates.discovery import resolve_template_source
from treadle.types.request import Conversation
from treadle_types.errors import ContextLengthError, ModelError, RequestError


def labelled(label):
    return label + "{{ messages[-1].content }}{% for t in tools or [] %}{{ t | tojson }}{% endfor %}"


def first_word(opened, tools=(), **options):
    prompt = Renderer(opened, tokenizer(SMOLLM2), **options).render(Conversation([user(" Hi")], tools))
    return tokenizer(SMOLLM2).decode(prompt.token_ids).split()[0]


def test_the_newest_kind_of_file_wins(tmp_path):
    files = {
        "tokenizer_config.json": {"chat_template": labelled("{{ bos_token }}"), "bos_token": {"content": "config"}}
    }
    assert first_word(folder_with(tmp_path, files)) == "config"
    assert first_word(folder_with(tmp_path, {"chat_template.json": {"chat_template": labelled("json")}})) == "json"
    assert first_word(folder_with(tmp_path, {"chat_template.jinja": labelled("jinja")})) == "jinja"


@pytest.mark.parametrize("in_files", [False, True])
def test_named_templates(tmp_path, in_files):
    names = ["default", "tool_use", "rag"]
    files = {"tokenizer_config.json": {"chat_template": [{"name": n, "template": labelled(n)} for n in names]}}
    if in_files:
        files = {f"additional_chat_templates/{name}.jinja": labelled(name) for name in names[1:]}
        files["chat_template.jinja"] = labelled("default")
    opened = folder_with(tmp_path, files)
    assert [first_word(opened), first_word(opened, [tool()]), first_word(opened, chat_template="rag")] == names


def test_overrides(tmp_path):
    (file := tmp_path / "mine.jinja").write_text(labelled("file"), encoding="utf-8-sig")
    assert [first_word(checkpoint(SMOLLM2), chat_template=given) for given in (file, str(file))] == ["file"] * 2
    for given, cause in [("absent.jinja", "not Jinja, a file"), ("\n{% if %}", "not valid Jinja at line 2")]:
        with pytest.raises(ModelError, match=cause):
            Renderer(checkpoint(SMOLLM2), tokenizer(SMOLLM2), chat_template=given)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("in_json", [False, True])
def test_a_template_file_however_it_was_saved(tmp_path, encoding, in_json):
    source = "é\n{{ messages[0].content }}"
    text = json.dumps({"chat_template": source}, indent=1) if in_json else source
    (file := tmp_path / "mine").write_text(text, encoding, newline="\r\n")
    assert resolve_template_source(checkpoint(SMOLLM2), file) == source


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "holds no chat template"),
        (b'{"template": "{{ messages }}"}', "holds no chat template"),
        (b'{"chat_template": [{"name": "default", "template": "{{ messages }}"}]}', "just one"),
        ("é {{ messages }}".encode("cp1252"), "not text in UTF-8"),
    ],
)
def test_a_file_that_is_no_template_is_refused(tmp_path, content, cause):
    (file := tmp_path / "mine").write_bytes(content)
    with pytest.raises(ModelError, match=cause):
        resolve_template_source(checkpoint(SMOLLM2), file)


def test_a_model_that_cannot_chat_loads_and_says_so_when_asked(tmp_path):
    for vocabulary, cause in [(tokenizer(SMOLLM2), "has no chat template"), (None, "has no tokenizer")]:
        renderer = Renderer(folder_with(tmp_path, {}), vocabulary)
        with pytest.raises(ModelError, match=cause):
            renderer.render(Conversation([user("Hi")]))


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ raise_exception('Only\nhaiku.') }}", "refused the conversation: Only haiku.$"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% include 'config.json' %}", "no loader"),
    ],
)
def test_a_failing_template_gives_one_line(template, cause):
    with pytest.raises(RequestError, match=cause):
        render(SMOLLM2, user("Hi"), chat_template=template)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [({"colour": 1}, "does not read 'colour'"), ({"messages": []}, "cannot set"), ({"tone": object()}, "JSON data")],
)
def test_template_arguments_are_used_or_refused(arguments, cause):
    with pytest.raises(RequestError, match=cause):
        render(SMOLLM2, user("Hi"), template_kwargs=arguments, chat_template=labelled("{{ tone }}"))


def test_a_call_cannot_be_continued():
    with pytest.raises(RequestError, match="continue_final_message"):
        render(SMOLLM2, user("Hi"), assistant(calls=[call("a", "Oslo")]), continue_final_message=True)


def limited(limit):
    return Renderer(checkpoint(SMOLLM2), tokenizer(SMOLLM2), max_context=limit)


def test_a_long_prompt_is_refused_with_both_numbers():
    conversation = Conversation([user("word " * 500)])
    count = len(limited(None).render(conversation).token_ids)
    assert len(limited(count).render(conversation).token_ids) == count
    with pytest.raises(ContextLengthError, match=f"has {count} tokens, .* holds {count - 1}"):
        limited(count - 1).render(conversation)


@pytest.mark.parametrize(
    "conversation",
    [
        Conversation([user("word " * 4_000_000)]),
        Conversation([user("word " * 1000)] * 4000),
        Conversation([user("a")] * 100_000),
        Conversation([user("a")], [tool(description="word " * 1_000_000)]),
    ],
)
def test_a_huge_prompt_is_refused_without_tokenizing_it(conversation, monkeypatch):
    encoded, encode = [], ControlTokenEscaper.encode
    monkeypatch.setattr(
        ControlTokenEscaper, "encode", lambda escaper, text: encoded.append(len(text)) or encode(escaper, text)
    )
    with pytest.raises(ContextLengthError, match="holds 8192"):
        limited(8192).render(conversation)
    assert sum(encoded) < 100_000


def test_a_long_text_of_few_tokens_fits():
    assert len(limited(30_000).render(Conversation([user("-" * 300_000)])).token_ids) < 30_000
