"""chat, stream and generate over a scripted model: everything above the engine really runs."""

import asyncio
import base64
import io
import json
from dataclasses import dataclass
from datetime import datetime
from enum import Enum
from typing import Annotated, Literal

import PIL.Image
import pytest
from pydantic import BaseModel, Field, field_validator

from treadle import (
    LLM,
    AsyncLLM,
    ContextLengthError,
    Image,
    ModelError,
    OutputError,
    SchemaError,
    ServerError,
    ToolCall,
)
from treadle.testing import Scripted


class Receipt(BaseModel):
    shop: str = Field(description="The name at the top")
    total: float

    @field_validator("total")
    @classmethod
    def positive(cls, total):
        if total <= 0:
            raise ValueError("a total is above zero")
        return total


@dataclass
class Visit:
    when: datetime


class Mood(Enum):
    GLAD = "glad"
    SAD = "sad"


GOOD, BAD = {"shop": "Mill", "total": 4.5}, {"shop": "Mill", "total": -1}


def prompt_text(request):
    return "\n".join(part for turn in request.turns for part in turn.parts if isinstance(part, str))


def png(colour="red"):
    data = io.BytesIO()
    PIL.Image.new("RGB", (8, 8), colour).save(data, "PNG")
    return data.getvalue()


def test_a_plain_reply():
    model = Scripted(["Hello there."])
    reply = LLM(model).chat("Hi", system="Be brief.")
    assert (str(reply), reply.parsed, reply.finish_reason, reply.confidence) == (*["Hello there."] * 2, "stop", {})
    assert reply.messages == [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello there."}]
    assert model.requests[0].messages[0] == {"role": "system", "content": "Be brief."}


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        (Receipt, Receipt(**GOOD)),
        (list[Receipt], [Receipt(**GOOD)]),
        (Visit, Visit(datetime(2024, 5, 1, 9, 30))),
        (Mood, Mood.SAD),
        (Annotated[int, Field(gt=3)], 4),
        (int | None, None),
        (dict, {"any": ["thing"]}),
        ({"type": "array", "items": {"type": "boolean"}}, [True]),
    ],
)
def test_any_type_is_a_schema(schema, value):
    assert LLM(Scripted([value])).chat("x", schema=schema).parsed == value


def test_an_invalid_answer_is_asked_for_again_with_the_error_shown():
    model = Scripted([BAD, GOOD])
    reply = LLM(model).chat("Read it.", schema=Receipt)
    first, second = model.requests
    assert reply.parsed == Receipt(**GOOD)
    assert second.messages[:-2] == first.messages, "the retry must be able to reuse the cached prompt"
    assert json.loads(second.messages[-2]["content"]) == BAD
    assert "/total" in second.messages[-1]["content"] and "above zero" in second.messages[-1]["content"]
    assert reply.messages == [{"role": "user", "content": "Read it."}, {"role": "assistant", "content": reply.text}]
    alone = [LLM(Scripted([item])).chat("Read it.", schema=Receipt, retries=0).usage for item in (BAD, GOOD)]
    assert reply.usage.completion_tokens == alone[0].completion_tokens + alone[1].completion_tokens
    assert reply.usage.prompt_tokens > 2 * alone[0].prompt_tokens


@pytest.mark.parametrize("retries", [0, 1, 3])
def test_retries_run_out(retries):
    model = Scripted([BAD] * 9)
    reply = LLM(model).chat("x", schema=Receipt, retries=retries)
    with pytest.raises(OutputError, match="above zero") as caught:
        _ = reply.parsed
    assert json.loads(caught.value.text) == BAD
    assert len(model.requests) == retries + 1


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"schema": {"type": "array", "uniqueItems": True}}, "[1, 1]"),
        ({"schema": {"not": {"const": 3}}}, "3"),
        ({"schema": set[int]}, "[1, 1]"),
        ({"schema": Annotated[int, Field(json_schema_extra={"not": {"const": 3}})]}, "3"),
        ({"schema": {"type": "object"}}, '{"a": 1, "a": 2}'),
        ({"schema": {"type": "number"}}, "1e999"),
        ({"schema": float}, "NaN"),
        ({"schema": Literal["a", "b"]}, '"c"'),
        ({"response_format": {"type": "json_object"}}, "[]"),
        ({"choices": ["yes", "no"]}, "maybe"),
        ({"regex": r"\d{3}"}, "12"),
        ({"grammar": 'root ::= "a"+'}, "ab"),
        ({"grammar": 'start: "a"+'}, "ab"),
    ],
)
def test_no_keyword_is_ignored(options, text):
    with pytest.raises(OutputError):
        _ = LLM(Scripted([text])).chat("x", retries=0, **options).parsed


@pytest.mark.parametrize(
    "options", [{"choices": ["aa", "b"]}, {"regex": "a+"}, {"grammar": 'root ::= "a"+'}, {"grammar": 'start: "a"+'}]
)
def test_text_shapes_parse_to_their_text(options):
    reply = LLM(Scripted(["aa"])).chat("x", **options)
    assert (reply.parsed, reply.confidence) == ("aa", {"": 1.0})


def test_output_cut_at_the_limit_is_not_a_success_and_is_not_retried():
    model = Scripted(["12 345", "7"])
    reply = LLM(model).chat("x", schema=int, max_tokens=1)
    assert (reply.text, reply.finish_reason, len(model.requests)) == ("12", "length", 1)
    with pytest.raises(OutputError, match="cut off"):
        _ = reply.parsed


@pytest.mark.parametrize("schema", [{"type": "nonsense"}, {"const": object()}, "a string", io.BytesIO, 3])
def test_an_unusable_schema_is_refused_before_the_model_is_asked(schema):
    model = Scripted(["1"])
    with pytest.raises(SchemaError) as caught:
        LLM(model).chat("x", schema=schema)
    assert "\n" not in str(caught.value) and not model.requests


def test_the_schema_is_shown_unless_it_is_there_or_declined():
    schema = {"type": "object", "properties": {"total": {"type": "number", "description": "Tax included"}}}
    model = Scripted([{}] * 6)
    llm = LLM(model)
    llm.chat("Read.", schema=schema)
    assert "Tax included" in prompt_text(model.requests[-1])
    llm.chat([{"role": "system", "content": "Read."}], schema=schema)
    assert "Tax included" in prompt_text(model.requests[-1])
    llm.chat("Read.", schema=schema, show_schema=False)
    assert prompt_text(model.requests[-1]) == "Read."
    for written in (json.dumps(schema), json.dumps(schema, indent=2), str(schema)):
        llm.chat("Read.", system=f"Use {written}", schema=schema)
        assert prompt_text(model.requests[-1]) == f"Use {written}\nRead."


def test_choices_and_patterns_are_shown():
    model = Scripted(["ham", "12"])
    LLM(model).chat("Sort it.", choices=["spam", "ham"])
    LLM(model).chat("Count it.", regex=r"\d+")
    assert "spam" in prompt_text(model.requests[0]) and r"\d+" in prompt_text(model.requests[1])


def test_each_choice_is_validated_and_retried_alone():
    model = Scripted([GOOD, BAD, GOOD | {"total": 3}, GOOD | {"total": 2}])
    reply = LLM(model).chat("x", schema=Receipt, n=3)
    assert reply.choices[0] is reply
    assert [choice.parsed.total for choice in reply.choices] == [4.5, 2, 3]
    assert [request.sampling["n"] for request in model.requests] == [3, 1]


def test_a_reply_is_the_fold_of_its_stream():
    def add(a: int, b: int) -> int: ...

    turn = ["Let me add.", ToolCall("add", {"a": 1, "b": 2}), ToolCall("add", {"a": 3, "b": 4})]
    whole = LLM(Scripted([turn])).chat("x", tools=[add])
    with LLM(Scripted([turn])).stream("x", tools=[add]) as stream:
        events = list(stream)
    assert "".join(event.text for event in events if event.type == "text") == whole.text == "Let me add."
    assert [event.call for event in events if event.type == "tool_call"] == whole.tool_calls == turn[1:]
    for call in whole.tool_calls:
        pieces = [event.text for event in events if event.type == "tool_call_delta" and event.id == call.id]
        assert len(pieces) > 1 and json.loads("".join(pieces)) == call.arguments
    assert (stream.reply.messages, stream.reply.usage) == (whole.messages, whole.usage)
    assert whole.finish_reason == "tool_calls"
    with pytest.raises(OutputError, match="called add"):
        _ = whole.parsed


def test_a_streamed_answer_is_never_retried_and_ends_in_an_error():
    model, seen = Scripted([BAD, GOOD]), []
    with pytest.raises(OutputError, match="above zero"):
        for event in LLM(model).stream("x", schema=Receipt, retries=3):
            seen.append(event.text)
    assert json.loads("".join(seen)) == BAD and len(model.requests) == 1


@pytest.mark.parametrize("strict", [True, False])
def test_a_strict_call_is_validated_beyond_its_grammar(strict):
    parameters = {"type": "object", "properties": {"ids": {"type": "array", "uniqueItems": True}}}
    tools = [{"type": "function", "function": {"name": "pick", "parameters": parameters, "strict": strict}}]
    bad, good = ToolCall("pick", {"ids": [1, 1]}), ToolCall("pick", {"ids": [1]})
    assert LLM(Scripted([bad, good])).chat("x", tools=tools).tool_calls == [good if strict else bad]
    if strict:
        with pytest.raises(OutputError, match="arguments of pick"):
            LLM(Scripted([bad, bad])).chat("x", tools=tools)


def test_messages_are_json_data_and_carry_their_media(tmp_path):
    (tmp_path / "a.png").write_bytes(png("red"))
    (tmp_path / "b.txt").write_text("a note")
    model = Scripted(["one", "two"])
    with io.BytesIO(png("blue")) as file:
        reply = LLM(model).chat([tmp_path / "a.png", Image(file, detail="low"), tmp_path / "b.txt", "Compare."])
    LLM(model).chat([*json.loads(json.dumps(reply.messages)), {"role": "user", "content": "Again."}])
    media = model.requests[1].media
    assert [base64.b64decode(item.source.split(",")[1]) for item in media] == [png("red"), png("blue"), b"a note"]
    assert media[1].detail == "low"


def test_a_continued_message_stays_one_message():
    begun = [{"role": "user", "content": "Count."}, {"role": "assistant", "content": "1, 2,"}]
    reply = LLM(Scripted([" 3"])).chat(begun, continue_final_message=True)
    assert (reply.text, reply.messages[1:]) == (" 3", [{"role": "assistant", "content": "1, 2, 3"}])


def test_scripted_errors_are_raised_and_a_spent_script_says_so():
    llm = LLM(Scripted([ServerError("down"), TimeoutError, "up"]))
    with pytest.raises(ServerError, match="down"):
        llm.chat("x")
    with pytest.raises(TimeoutError):
        list(llm.stream("x"))
    assert llm.generate("x").text == "up"
    with pytest.raises(ModelError, match="no reply left"):
        llm.chat("x")


def test_a_closed_model_refuses_calls():
    with LLM(Scripted(["a"])) as llm:
        pass
    llm.close()
    with pytest.raises(ServerError, match="closed"):
        llm.chat("x")


def test_the_async_face_does_the_same():
    async def main():
        async with AsyncLLM(Scripted([BAD, GOOD, "a b c", *range(20)])) as llm:
            assert (await llm.chat("x", schema=Receipt)).parsed == Receipt(**GOOD)
            async with llm.stream("x") as stream:
                assert [event.text async for event in stream] == ["a", " b", " c"]
            assert stream.reply.text == "a b c"
            replies = await asyncio.gather(*(llm.chat("x", schema=int) for _ in range(20)))
            assert [reply.parsed for reply in replies] == list(range(20))

    asyncio.run(main())


def test_the_two_faces_have_the_same_methods():
    import inspect

    def methods(face):
        public = {name: value for name, value in vars(face).items() if name[0] != "_" and callable(value)}
        return {
            name: [(p.name, p.default) for p in inspect.signature(method).parameters.values()]
            for name, method in public.items()
        }

    assert methods(LLM) == methods(AsyncLLM) != {}


def test_with_no_room_to_ask_again_the_answers_own_fault_stands():
    reply = LLM(Scripted([BAD, ContextLengthError("too long")])).chat("x", schema=Receipt)
    assert "above zero" in str(reply.error)
