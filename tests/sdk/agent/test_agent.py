"""The agent loop, over a scripted model."""

import asyncio
import functools
import json
import threading
from datetime import date
from typing import Annotated, Literal

import PIL.Image
import pytest
from pydantic import BaseModel, Field

from tests.sdk.test_chat import BAD, GOOD, Receipt, png
from treadle import LLM, AsyncLLM, Image, RequestError, SchemaError, StepLimitError, ToolCall
from treadle.testing import Scripted
from treadle.tools.functions import FunctionTool


def add(a: int, b: int = 1) -> int:
    """Add two numbers."""
    return a + b


def results(messages):
    return [message["content"] for message in messages if message["role"] == "tool"]


def run_async(model, *arguments, **options):
    return asyncio.run(AsyncLLM(model).run(*arguments, **options))


def run_blocking(model, *arguments, **options):
    return LLM(model).run(*arguments, **options)


either_face = pytest.mark.parametrize("run", [run_blocking, run_async])


@either_face
def test_steps_end_in_a_schema_and_each_extends_the_last(run):
    model = Scripted([ToolCall("add", {"a": 1, "b": 2}), ToolCall("add", {"a": 3}), BAD, GOOD])
    reply = run(model, "Add up.", tools=[add], schema=Receipt, system="Be exact.", tool_choice="required")
    assert reply.parsed == Receipt(**GOOD)
    assert [m["role"] for m in reply.messages] == ["user", "assistant", "tool", "assistant", "tool", "assistant"]
    assert results(reply.messages) == ["3", "4"] and reply.messages[0]["content"] == "Add up."
    assert reply.messages[2]["tool_call_id"] == reply.messages[1]["tool_calls"][0]["id"]
    assert [request.tool_choice for request in model.requests] == ["required", "auto", "auto", "auto"]
    for earlier, later in zip(model.requests, model.requests[1:], strict=False):
        assert later.messages[: len(earlier.messages)] == earlier.messages
    assert len(reply.step_usage) == 3 and reply.step_usage[-1] == reply.usage


class Place(BaseModel):
    city: str


def book(
    place: Place, /, day: "date", schema: Literal["a", "b"] = "a", *, _seats: Annotated[int, Field(gt=0)] = 1, db=None
):
    """Book a trip.

    Args:
        day: When to go,
            in local time.

    Returns:
        A ticket.
    """
    return {"city": place.city, "weekday": day.isoweekday(), "seats": _seats, "db": db, "day": day}


def test_a_function_is_described_by_its_signature_and_docstring():
    function = FunctionTool(functools.partial(book, db="main")).spec["function"]
    assert (function["name"], function["description"]) == ("book", "Book a trip.\n\nReturns:\n    A ticket.")
    assert function["parameters"]["required"] == ["place", "day"]
    properties = function["parameters"]["properties"]
    assert list(properties) == ["place", "day", "schema", "_seats"]
    assert properties["day"] == {"type": "string", "format": "date", "description": "When to go, in local time."}


def test_arguments_arrive_typed_and_results_leave_as_json():
    model = Scripted([ToolCall("book", {"place": {"city": "Ghent"}, "day": "2024-05-01"}), "Done."])
    (result,) = results(LLM(model).run("Go.", tools=[functools.partial(book, db="main")]).messages)
    assert json.loads(result) == {"city": "Ghent", "weekday": 3, "seats": 1, "db": "main", "day": "2024-05-01"}


def test_tools_that_cannot_work_are_refused_up_front():
    def opaque(lock: threading.Thread): ...

    llm, described = LLM(Scripted([])), {"type": "function", "function": {"name": "ask"}}
    with pytest.raises(SchemaError, match="opaque"):
        llm.run("x", tools=[opaque])
    with pytest.raises(RequestError, match="needs a name"):
        llm.run("x", tools=[lambda: 1])
    with pytest.raises(RequestError, match="ask has no function"):
        llm.run("x", tools=[described])
    with pytest.raises(RequestError, match="pause_before names ad,"):
        llm.run("x", tools=[add], pause_before=["ad"])


@either_face
def test_whatever_goes_wrong_in_a_call_is_told_to_the_model(run):
    def divide(a: int, b: int):
        return a / b

    async def lost():
        return Image("/nonexistent/a.png")

    calls = [("divide", {"a": 1, "b": 0}), ("divide", {"a": "x", "b": 1}), ("divide", {"a": 1, "b": 1, "c": 1})]
    calls += [("multiply", {}), ("lost", {}), ("divide", {"a": 1, "b": 2})]
    model = Scripted([[ToolCall(*call) for call in calls], "Done."])
    assert run(model, "x", tools=[divide, lost]).text == "Done."
    expected = ["ZeroDivisionError", "invalid: /a", "invalid: /c", "no tool named multiply", "a.png", "0.5"]
    for result, words in zip(results(model.requests[1].messages), expected, strict=True):
        assert words in result


@either_face
def test_parallel_calls_really_overlap(run):
    threads, tasks = threading.Barrier(2, timeout=30), asyncio.Barrier(2)

    def meet(n: int):
        threads.wait()
        return n

    async def greet(n: int):
        await asyncio.wait_for(tasks.wait(), 30)
        return n

    @functools.wraps(greet)
    def decorated(n):
        return asyncio.sleep(0, -n)

    decorated.__name__ = "decorated"
    calls = [ToolCall(name, {"n": n}) for n, name in enumerate(["meet", "greet", "meet", "greet", "decorated"])]
    reply = run(Scripted([calls, "Done."]), "x", tools=[meet, greet, decorated])
    assert results(reply.messages) == ["0", "1", "2", "3", "-4"]


def test_where_tools_run():
    def thread():
        return threading.get_ident()

    async def loop():
        return id(asyncio.get_running_loop())

    async def main():
        reply = await AsyncLLM(Scripted([ToolCall("loop"), ToolCall("thread"), ""])).run("x", tools=[thread, loop])
        on_loop, on_thread = results(reply.messages)
        assert on_loop == str(await loop()) and on_thread != str(thread())
        assert LLM(Scripted([ToolCall("loop"), "in a notebook"])).run("x", tools=[loop]).text == "in a notebook"

    asyncio.run(main())
    reply = LLM(Scripted([[ToolCall("thread")] * 2, ""])).run("x", tools=[thread], parallel_tool_calls=False)
    assert results(reply.messages) == [str(thread())] * 2


def test_images_go_back_to_the_model_as_they_were_when_returned(tmp_path):
    def screenshot(colour: str):
        (tmp_path / "screen.png").write_bytes(png(colour))
        return ["The screen:", Image(tmp_path / "screen.png")]

    def plot():
        return PIL.Image.new("RGB", (4, 4))

    model = Scripted([*(ToolCall("screenshot", {"colour": c}) for c in ("red", "blue")), ToolCall("plot"), "Done."])
    reply = LLM(model).run("x", tools=[screenshot, plot])
    red, blue, _ = model.requests[-1].media
    assert (red.source.data, blue.source.data) == (png("red"), png("blue"))
    assert [part["type"] for part in results(json.loads(json.dumps(reply.messages)))[0]] == ["text", "image_url"]


def test_steps_stream():
    model = Scripted([[ToolCall("add", {"a": 1}), ToolCall("add", {})], "Two."])
    with LLM(model).run_stream("x", tools=[add]) as stream:
        events = [event for event in stream if event.type != "tool_call_delta"]
    assert [event.type for event in events] == [*["tool_call"] * 2, *["tool_result"] * 2, "text", "text"]
    assert [(event.id, event.is_error) for event in events[2:4]] == [
        (events[0].call.id, False),
        (events[1].call.id, True),
    ]
    assert (events[2].content, stream.reply.text) == ("2", "Two.")


def test_the_step_limit_leaves_a_conversation_that_can_go_on():
    model = Scripted([*[ToolCall("add", {"a": 1})] * 3, "Done."])
    with pytest.raises(StepLimitError, match="max_steps") as caught:
        LLM(model).run("x", tools=[add], max_steps=3, system="Secret.")
    assert len(model.requests) == 3 and "Secret." not in json.dumps(caught.value.messages)
    assert results(LLM(model).run(caught.value.messages, tools=[add]).messages) == ["2"] * 3


def test_a_turn_that_was_cut_off_runs_nothing():
    model = Scripted([[ToolCall("add", {"a": 1}), "and on " * 50]])
    reply = LLM(model).run("x", tools=[add], max_tokens=20)
    assert (reply.finish_reason, results(reply.messages)) == ("length", [])


class Paused:
    """A turn that reads one file and deletes two, stopped for approval."""

    def __init__(self, *later):
        self.ran = []
        turn = [
            ToolCall("delete", {"name": "a"}, "a"),
            ToolCall("read", {}, "r"),
            ToolCall("delete", {"name": "b"}, "b"),
        ]
        self.model = Scripted([turn, *later])
        self.reply = self.go("Tidy up.")

    def read(self):
        self.ran.append("read")
        return "text"

    def delete(self, name: str):
        self.ran.append(name)
        return "gone"

    def go(self, messages=None, **options):
        messages = messages or json.loads(json.dumps(self.reply.messages))
        options = {"tools": [self.read, self.delete], "pause_before": ["delete"]} | options
        self.reply = LLM(self.model).run(messages, **options)
        return self.reply


def test_a_pause_comes_before_the_whole_turn_and_decisions_settle_it():
    agent = Paused("Done.")
    assert (agent.reply.finish_reason, len(agent.reply.tool_calls), agent.ran) == ("tool_calls", 3, [])
    reply = agent.go(decisions={"a": True, "b": "it is my only copy"})
    assert (reply.text, sorted(agent.ran)) == ("Done.", ["a", "read"])
    assert results(reply.messages) == ["gone", "text", "Error: the user declined this call: it is my only copy"]


@pytest.mark.parametrize("options", [{}, {"decisions": {}}, {"pause_before": None}])
def test_an_undecided_call_never_runs(options):
    agent = Paused()
    before = agent.reply.messages
    reply = agent.go(**options)
    assert (reply.finish_reason, reply.messages, agent.ran) == ("tool_calls", before, [])


def test_decisions_may_come_one_at_a_time():
    agent = Paused("Done.")
    assert [call.id for call in agent.go(decisions={"b": True}).tool_calls] == ["a", "r"]
    reply = agent.go(decisions={"a": False, "b": True})
    assert agent.ran == ["b", "read"]
    assert [message["tool_call_id"] for message in reply.messages if message["role"] == "tool"] == ["a", "r", "b"]


def test_an_approval_does_not_carry_over_to_a_later_call_with_the_same_id():
    agent = Paused(ToolCall("delete", {"name": "everything"}, "a"))
    assert agent.go(decisions={"a": True, "b": True}).finish_reason == "tool_calls"
    assert "everything" not in agent.ran


@pytest.mark.parametrize("decisions", [{"z": True}, {"a": 1}, {"a": None}, ["a"]])
def test_unclear_decisions_are_refused(decisions):
    with pytest.raises(RequestError, match="decisions"):
        Paused().go(decisions=decisions)


def test_the_caller_can_answer_a_call_itself():
    options = {"tools": [{"type": "function", "function": {"name": "ask_user"}}], "pause_before": ["ask_user"]}
    llm = LLM(Scripted([ToolCall("ask_user"), "Blue it is."]))
    reply = llm.run("Pick a colour.", **options)
    told = {"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": "blue"}
    assert llm.run([*reply.messages, told], **options).text == "Blue it is."


def test_a_tool_that_exits_reaches_the_caller_and_breaks_no_later_run():
    async def leave(really: bool):
        if really:
            raise SystemExit(3)
        return "stayed"

    llm = LLM(Scripted([ToolCall("leave", {"really": True}), ToolCall("leave", {"really": False}), ""]))
    with pytest.raises(SystemExit):
        llm.run("x", tools=[leave])
    assert results(llm.run("x", tools=[leave]).messages) == ["stayed"]


def test_unusual_functions_are_tools_too():
    class Counter:
        """Count."""

        async def __call__(self, step: int = Field(2, description="How far")):
            return step

    def search(query, *more, limit: float = float("inf"), **filters: int):
        """Search.

        :param query: What to find
        """
        return [query, str(limit), filters]

    calls = [ToolCall("Counter"), ToolCall("search", {"query": "007", "year": 1999})]
    model = Scripted([calls, ""])
    reply = LLM(model).run("x", tools=[Counter(), search])
    assert results(reply.messages) == ["2", '["007", "inf", {"year": 1999}]']
    assert model.requests[0].tools[1]["function"]["parameters"]["properties"]["query"]["description"] == "What to find"
