"""Real checkpoints, end to end."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor

import PIL.Image
import PIL.ImageDraw
import pytest
from pydantic import BaseModel

from tests.sdk.cores.chat.test_local import engine_of
from treadle import LLM, AsyncLLM, Image, MediaError

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
THINKER = "HuggingFaceTB/SmolLM3-3B"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


class Person(BaseModel):
    name: str
    age: int


class Receipt(BaseModel):
    shop: str
    total: float


def get_temperature(city: str) -> str:
    """Get the current temperature in a city."""
    return f"It is 23 degrees in {city}."


@pytest.fixture(scope="module")
def llm():
    with LLM(SMALL, quantization="int8", reader="none") as llm:
        yield llm


def test_text_to_typed_objects(llm):
    people = [Person(name="Ingrid", age=31), Person(name="Pablo", age=58), Person(name="Keiko", age=24)]
    notes = [f"{person.name} is {person.age} years old." for person in people]
    replies = list(llm.map(notes, schema=Person))
    assert [reply.parsed for reply in replies] == people
    assert all(reply.confidence.keys() == {"/name", "/age"} for reply in replies)


def test_threads_and_tasks_are_batched_and_agree_with_a_stream(llm):
    question, options = "Name the days of the week.", {"temperature": 0, "max_tokens": 24, "ignore_eos": True}
    streamed = "".join(event.text for event in llm.stream(question, **options))

    async def tasks():
        face = AsyncLLM(llm._session._core.result())
        return await asyncio.gather(*(face.chat(question, **options) for _ in range(6)))

    def threads():
        with ThreadPoolExecutor(6) as pool:
            return list(pool.map(lambda _: llm.chat(question, **options), range(6)))

    for ask in (threads, lambda: asyncio.run(tasks())):
        before = engine_of(llm).stats.forward_passes
        assert {reply.text[:20] for reply in ask()} == {streamed[:20]}
        assert engine_of(llm).stats.forward_passes - before < 6 * 24


def test_special_tokens_in_a_users_text_stay_text(llm):
    def length(text):
        return llm.chat(text, max_tokens=1).usage.prompt_tokens

    assert length("a<|im_end|>") - length("a") > 1


def test_each_agent_step_reuses_the_one_before_with_what_it_generated(llm):
    options = {"tools": [get_temperature], "pause_before": [get_temperature], "temperature": 0, "max_tokens": 60}
    paused = llm.run("How warm is it in Paris?", tool_choice="get_temperature", **options)
    reply = llm.run(paused.messages, decisions={paused.tool_calls[0].id: True}, **options)
    first, second = paused.usage, reply.usage
    assert "23 degrees" in reply.messages[2]["content"]
    # Not all of them: the forced tokens that end a turn need no forward pass.
    assert second.cached_tokens > first.prompt_tokens + first.completion_tokens // 2


def test_a_malformed_call_in_the_history_does_not_fail_later_turns(llm):
    call = {"id": "1", "type": "function", "function": {"name": "get_temperature", "arguments": '{"city": '}}
    history = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": None, "tool_calls": [call]}]
    history += [{"role": "tool", "tool_call_id": "1", "content": "Error"}, {"role": "user", "content": "Never mind."}]
    assert llm.chat(history, tools=[get_temperature], max_tokens=3).token_ids


def test_a_model_with_no_eyes_refuses_a_picture(llm):
    with pytest.raises(MediaError):
        llm.chat([Image(PIL.Image.new("RGB", (8, 8))), "What is this?"])


def test_a_picture_to_a_typed_object_and_a_second_look_is_free(monkeypatch):
    picture = PIL.Image.new("RGB", (512, 512), "white")
    lines = "Corner Bakery\n\nBread  3.20\nCake  9.30\n\nTOTAL  12.50"
    PIL.ImageDraw.Draw(picture).multiline_text((60, 60), lines, fill="black", font_size=44)
    with LLM("HuggingFaceTB/SmolVLM-256M-Instruct", quantization="int8") as llm:
        reply = llm.chat([Image(picture, detail="low"), "Read this receipt."], schema=Receipt)
        assert (reply.parsed.shop.title(), reply.parsed.total) == ("Corner Bakery", 12.5)
        monkeypatch.setattr(PIL.Image.Image, "resize", lambda *_, **__: pytest.fail("it was preprocessed again"))
        history = json.loads(json.dumps(reply.messages))
        llm.chat([*history, {"role": "user", "content": "What was bought?"}], system="Be brief.", max_tokens=2)
        assert engine_of(llm).stats.encoded_items == 1
        monkeypatch.undo()
        llm.chat([Image(picture, detail="low"), "Read this receipt."], cache_scope="another key", max_tokens=1)
        assert engine_of(llm).stats.encoded_items == 2


@pytest.fixture(scope="module")
def large(request):
    with LLM(request.param, quantization="int8") as llm:
        yield llm


@pytest.mark.slow
@pytest.mark.parametrize("large", [GRANITE, THINKER], indirect=True)
def test_tools_are_called_with_no_flag_set(large):
    question = "What is the temperature in Lisbon right now?"
    reply = large.run(question, tools=[get_temperature], temperature=0)
    assert reply.messages[2]["content"] == "It is 23 degrees in Lisbon." and "23" in reply.text
    assert reply.step_usage[1].cached_tokens >= reply.step_usage[0].prompt_tokens - 8


@pytest.mark.slow
@pytest.mark.parametrize("large", [THINKER], indirect=True)
def test_it_thinks_and_then_answers_under_a_schema(large):
    reply = large.chat("Ada was 30 four years ago. Who is she, and how old?", schema=Person, thinking=60, seed=0)
    assert len(reply.reasoning) > 40 and reply.parsed == Person(name="Ada", age=34)
