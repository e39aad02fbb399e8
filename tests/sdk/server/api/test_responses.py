"""Responses through the real `openai` client."""

import base64
import json
from dataclasses import replace
from itertools import groupby

import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.types.responses import Response, ResponseItemList, ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter

from tests.sdk.server.serving import Replay, Steered, serving
from treadle import ContextLengthError, ServerError, ToolCall
from treadle.cores import End, Logprob, Update
from treadle.server.api.common.tools import CustomInputDecoder
from treadle.server.http import streaming
from treadle.testing import Scripted
from treadle_types.events import ReasoningEvent, TextEvent

PATH = "/v1/responses"
AWKWARD = 'Zoë said "hi"\n\ndata: [DONE]\n\n\u2028 \\ 🧵'
WEATHER = {"type": "function", "name": "weather", "parameters": {"type": "object"}, "strict": False}
GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": 'start: "*** Begin\\n" /[^*]+/ "*** End"'}
PATCH = {"type": "custom", "name": "apply_patch", "description": "Edit files.", "format": GRAMMAR}
THOUGHT = Replay(
    Update(0, [ReasoningEvent("Let me ")], [1], [Logprob("Let me ", -2, 1, b"Let me ")]),
    Update(0, [ReasoningEvent("see.")], [2], [Logprob("see.", -2, 2, b"see.")]),
    Update(0, [TextEvent("Four")], [3], [Logprob("Four", -1, 3, b"Four")]),
    Update(0, end=End("stop", 40, cached_tokens=32, reasoning_tokens=2)),
)


class City(BaseModel):
    name: str
    size: int


def whole(server, **fields):
    return server.client.responses.parse(**{"model": "m", "input": "Hello", **fields})


def streamed(server, **fields):
    with server.client.responses.stream(**{"model": "m", "input": "Hello", **fields}) as stream:
        return stream.get_final_response()


def post(server, **fields):
    return server.http.post(PATH, json={"model": "m", "input": "Hello", **fields})


def events(server, **fields):
    """Each event on the wire, in order and without a gap."""
    frames = post(server, stream=True, **fields).text.removesuffix("\n\n").split("\n\n")
    found = [json.loads(frame.partition("\ndata: ")[2]) for frame in frames]
    assert [frame.partition("\n")[0] for frame in frames] == [f"event: {event['type']}" for event in found]
    assert [event["sequence_number"] for event in found] == list(range(len(found)))
    return found


def typed(found):
    adapter = TypeAdapter(ResponseStreamEvent)
    return [adapter.validate_json(json.dumps(event), strict=True) for event in found]


def kinds(found):
    return [kind.removeprefix("response.") for kind, _ in groupby(event["type"] for event in found)]


both_ways = pytest.mark.parametrize("ask", [whole, streamed])


@both_ways
def test_text_a_typed_answer_and_options(ask):
    with serving([AWKWARD, City(name="Oslo", size=7), ""]) as server:
        extras = {"top_k": 3, "seed": 1}
        first = ask(server, instructions="Be brief.", temperature=0.5, max_output_tokens=99, extra_body=extras)
        assert ask(server, text_format=City).output_parsed == City(name="Oslo", size=7)
        assert [item.type for item in ask(server).output] == ["message"]
    assert (first.output_text, first.status, first.instructions) == (AWKWARD, "completed", "Be brief.")
    request = server.core.requests[0]
    assert request.messages == [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}]
    assert request.sampling == {"temperature": 0.5, "max_tokens": 99, **extras}


@both_ways
def test_reasoning_usage_and_logprobs(ask):
    with serving(THOUGHT) as server:
        response = ask(server, include=["message.output_text.logprobs"])
    reasoning, message = response.output
    assert (reasoning.content[0].text, reasoning.summary) == ("Let me see.", [])
    assert [(token.token, token.logprob) for token in message.content[0].logprobs] == [("Four", -1)]
    usage = response.usage
    assert (usage.input_tokens, usage.output_tokens, usage.total_tokens) == (40, 3, 43)
    assert (usage.input_tokens_details.cached_tokens, usage.output_tokens_details.reasoning_tokens) == (32, 2)


def test_the_order_of_events_of_reasoning_and_text():
    with serving(THOUGHT) as server:
        found, summarized = events(server), events(server, reasoning={"summary": "auto"})
    assert kinds(found) == [
        *("created", "in_progress"),
        *("output_item.added", "content_part.added", "reasoning_text.delta", "reasoning_text.done"),
        *("content_part.done", "output_item.done"),
        *("output_item.added", "content_part.added", "output_text.delta", "output_text.done"),
        *("content_part.done", "output_item.done", "completed"),
    ]
    assert typed(found)[0].response.output == []
    summary = [event for event in typed(summarized) if event.type == "response.reasoning_summary_text.delta"]
    assert "".join(event.delta for event in summary) == summarized[-1]["response"]["output"][0]["summary"][0]["text"]


def test_the_events_of_calls_add_up_to_the_response_that_is_stored():
    patch = "*** Begin\n" + AWKWARD + "*** End"
    turn = ["Looking.", ToolCall("weather", {"city": AWKWARD}), ToolCall("apply_patch", {"input": patch})]
    with serving([turn, turn]) as server:
        found = events(server, tools=[WEATHER, PATCH])
        last = found[-1]["response"]
        assert server.http.get(f"{PATH}/{last['id']}").json() == last
        other = Response.model_validate_json(post(server, tools=[WEATHER, PATCH]).text, strict=True)
    assert kinds(found)[8:] == [
        *("output_item.added", "function_call_arguments.delta", "function_call_arguments.done", "output_item.done"),
        *("output_item.added", "custom_tool_call_input.delta", "custom_tool_call_input.done", "output_item.done"),
        "completed",
    ]
    assert [event["item"] for event in found if event["type"] == "response.output_item.done"] == last["output"]
    deltas = [event for event in typed(found) if event.type.endswith(".delta")]
    assert all(event.item_id == last["output"][event.output_index]["id"] for event in deltas)
    joined = ["".join(event.delta for event in deltas if event.output_index == index) for index in range(3)]
    assert joined == ["Looking.", last["output"][1]["arguments"], patch]
    assert [{**item, "id": ""} for item in other.to_dict()["output"]] == [{**item, "id": ""} for item in last["output"]]


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.text(), st.booleans(), st.integers(1, 7))
def test_a_custom_input_is_the_same_for_every_split(text, escaped, size):
    arguments, reader = json.dumps({"input": text}, ensure_ascii=escaped), CustomInputDecoder()
    assert "".join(reader.feed(arguments[start : start + size]) for start in range(0, len(arguments), size)) == text


@both_ways
def test_a_tool_loop_with_namespaces_by_previous_response_id(ask):
    crm = {"type": "namespace", "name": "mcp__crm__", "description": "Customers.", "tools": [WEATHER]}
    with serving([ToolCall("mcp__crm__weather", {"city": "007"}), "Sunny.", "Yes."]) as server:
        first = ask(server, tools=[WEATHER, crm], instructions="Not carried on.")
        (call,) = first.output
        assert (call.name, call.namespace, json.loads(call.arguments)) == ("weather", "mcp__crm__", {"city": "007"})
        result = {"type": "function_call_output", "call_id": call.call_id, "output": "sun"}
        second = ask(server, tools=[WEATHER, crm], input=[result], previous_response_id=first.id)
        server.client.responses.delete(first.id)
        assert ask(server, input="Sure?", previous_response_id=second.id).previous_response_id == second.id
    offered, _, last = server.core.requests
    assert [(tool["function"]["name"], tool["function"].get("description")) for tool in offered.tools] == [
        ("weather", None),
        ("mcp__crm__weather", "Customers."),
    ]
    assert [turn.role for turn in last.turns] == ["user", "assistant", "tool", "assistant", "user"]
    assert (last.turns[1].calls[0].name, last.turns[2].call_id) == ("mcp__crm__weather", call.call_id)


@both_ways
def test_a_custom_tools_grammar_is_shown_and_checked(ask):
    digits = {"type": "custom", "name": "pin", "format": {"type": "grammar", "syntax": "regex", "definition": r"\d+"}}
    with serving([ToolCall("apply_patch", {"input": "rm -r"}), ToolCall("pin", {"input": "12"})]) as server:
        with pytest.raises(openai.APIError, match="does not follow the tool's grammar"):
            ask(server, tools=[PATCH])
        assert ask(server, tools=[PATCH, digits], tool_choice={"type": "custom", "name": "pin"}).output[0].input == "12"
        with pytest.raises(openai.BadRequestError):
            ask(server, tools=[PATCH | {"format": GRAMMAR | {"definition": "start: ("}}])
    shown = [tool["function"]["parameters"]["properties"]["input"] for tool in server.core.requests[1].tools]
    assert GRAMMAR["definition"] in shown[0]["description"]
    assert shown[1]["pattern"] == r"^(?:\d+)$"


def test_allowed_tools():
    with serving([ToolCall("weather")]) as server:
        choice = {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "weather"}]}
        whole(server, tools=[PATCH, WEATHER], tool_choice=choice)
    (request,) = server.core.requests
    assert ([tool["function"]["name"] for tool in request.tools], request.tool_choice) == (["weather"], "required")


def test_reasoning_comes_back_whole_sealed_or_by_reference():
    script = Scripted(["ok"] * 3)
    with serving(THOUGHT, others={"next": script}) as server:
        thought, said = whole(server, include=["reasoning.encrypted_content"]).output
        sealed = {"type": "reasoning", "summary": [], "encrypted_content": thought.encrypted_content}
        for item in (thought, sealed, {"type": "item_reference", "id": thought.id}):
            asking = {"role": "user", "content": "Why?"}
            whole(server, model="next", input=[asking, item, {"id": said.id}, asking], store=False)
    assert [(r.turns[1].reasoning, r.turns[1].parts) for r in script.requests] == [("Let me see.", ("Four",))] * 3


def test_verbosity_is_an_instruction_and_earlier_reasoning_can_be_left_out():
    asking = {"role": "user", "content": "Why?"}
    thought = {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]}
    with serving(["ok"]) as server:
        whole(server, input=[asking, thought] * 2, text={"verbosity": "low"}, reasoning={"context": "current_turn"})
    (request,) = server.core.requests
    assert "short" in request.turns[0].parts[0]
    assert [turn.reasoning for turn in request.turns if turn.role == "assistant"] == ["", "Hm."]


def test_references_cannot_make_a_conversation_larger_than_a_body():
    with serving(["a" * 4000, "ok"], max_body=10_000) as server:
        reference = {"id": whole(server).output[0].id}
        assert post(server, input=[reference] * 3).status_code == 413
        assert post(server, input=[reference] * 2).status_code == 200


def test_nor_give_it_more_values(monkeypatch):
    monkeypatch.setattr("treadle.server.api.responses.conversation.MAX_PUNCTUATION", 500)
    with serving(["ok", "ok"]) as server:
        whole(server, input=[{"id": "msg_1", "role": "user", "content": "Hello", "added": [[]] * 100}])
        assert "500 values" in post(server, input=[{"id": "msg_1"}] * 3).text
        assert post(server, input=[{"id": "msg_1"}] * 2).status_code == 200


def test_what_is_stored_is_listed_deleted_and_kept_from_other_keys(tmp_path):
    said = [{"role": role, "content": f"turn {n}"} for n, role in enumerate(["user", "assistant"] * 2 + ["user"])]
    with serving(["a", "b"], api_key=["unused", "other"], data_folder=tmp_path) as server:
        kept, unkept = whole(server, input=said, metadata={"job": "7"}), whole(server, store=False)
    with serving([], api_key=["unused", "other"], data_folder=tmp_path) as server:
        ours, theirs = server.client.responses, server.client.with_options(api_key="other").responses
        assert ours.retrieve(kept.id).metadata == {"job": "7"}
        ResponseItemList.model_validate_json(ours.input_items.with_raw_response.list(kept.id).text, strict=True)
        listed = ours.input_items.list(kept.id, limit=2)
        assert [item.content[0].text for item in listed] == [f"turn {n}" for n in (4, 3, 2, 1, 0)]
        for absent in (
            lambda: ours.retrieve(unkept.id),
            lambda: theirs.retrieve(kept.id),
            lambda: theirs.delete(kept.id),
            lambda: theirs.input_items.list(kept.id),
            lambda: theirs.create(model="m", input=[{"type": "item_reference", "id": kept.output[0].id}]),
            lambda: theirs.create(model="m", input="Go on.", previous_response_id=kept.id),
            lambda: (ours.delete(kept.id), ours.retrieve(kept.id)),
            lambda: ours.create(model="m", input=[{"type": "item_reference", "id": kept.output[0].id}]),
        ):
            with pytest.raises(openai.NotFoundError):
                absent()


def test_pictures_and_files_inline_uploaded_and_in_results():
    inline = "data:image/png;base64," + base64.b64encode(b"picture").decode()
    with serving(["ok"]) as server:
        uploaded = server.client.files.create(file=("a.pdf", b"uploaded"), purpose="user_data")
        parts = [
            {"type": "input_image", "image_url": inline, "detail": "low"},
            {"type": "input_file", "file_id": uploaded.id},
            {"type": "input_file", "filename": "b.txt", "file_data": base64.b64encode(b"bare").decode()},
        ]
        call = {"type": "function_call", "call_id": "c", "name": "look", "arguments": "{broken"}
        result = {"type": "function_call_output", "call_id": "c", "output": parts[:1]}
        whole(server, input=[{"role": "user", "content": parts}, call, result])
    (request,) = server.core.requests
    assert [item.source.data for item in request.media] == [b"picture", b"uploaded", b"bare", b"picture"]
    assert (request.media[0].detail, request.turns[1].calls[0].arguments) == ("low", "{broken")


def test_a_cut_response_is_incomplete():
    with serving(["one two three", "one two three", ToolCall("weather", {"city": "Oslo"})]) as server:
        responses = [post(server, max_output_tokens=2).json(), events(server, max_output_tokens=2)[-1]["response"]]
        cut_call = events(server, max_output_tokens=2, tools=[WEATHER])
    assert typed(cut_call)[-1].type == "response.incomplete"
    for response in [*responses, cut_call[-1]["response"]]:
        assert (response["status"], response["incomplete_details"]) == ("incomplete", {"reason": "max_output_tokens"})
        assert response["output"][-1]["status"] == "incomplete"


def test_a_stream_that_fails():
    with serving(Replay(Update(0, [TextEvent("So far")], [1]), error=ServerError("a step failed"))) as server:
        with pytest.raises(openai.APIError, match="a step failed"):
            streamed(server)
        found = events(server)
    assert kinds(found)[-3:] == ["output_text.delta", "error", "failed"]
    assert typed(found)[-1].response.error.code == "server_error"


@both_ways
def test_a_prompt_that_is_too_long_has_the_code_that_agents_compact_on(ask):
    with serving([ContextLengthError("too long")]) as server, pytest.raises(openai.APIError) as caught:
        ask(server)
    assert caught.value.code == "context_length_exceeded"


def test_truncation_drops_the_oldest_exchanges_and_counting_agrees():
    script = Scripted(["ok", "ok"])
    script.info = replace(script.info, max_context=12)
    said = [{"role": role, "content": f"turn {n}"} for n, role in enumerate(["user", "assistant"] * 3 + ["user"])]
    fields = {"model": "m", "input": said, "instructions": "Rules", "truncation": "auto"}
    with serving(script) as server:
        assert whole(server, **fields).usage.input_tokens == 7
        assert server.client.responses.input_tokens.count(**fields).input_tokens == 7
        assert whole(server, **fields | {"truncation": "disabled"}).usage.input_tokens == 15
    assert [message["content"] for message in script.requests[0].messages] == ["Rules", "turn 4", "turn 5", "turn 6"]


def test_real_events_keep_a_long_prefill_alive_and_a_closed_stream_cancels(monkeypatch):
    monkeypatch.setattr(streaming, "HEARTBEAT", 0.02)
    with serving(Steered()) as server:
        with server.client.responses.create(model="m", input="Hello", stream=True) as stream:
            beats = [next(stream) for _ in range(5)]
        assert server.core.cancelled.wait(20)
    assert [(event.type, event.sequence_number) for event in beats[1:]] == [
        ("response.in_progress", number) for number in range(1, 5)
    ]


@pytest.mark.parametrize(
    ("thinks", "effort", "sent"), [(None, "high", "high"), (False, "high", None), (True, "none", "low")]
)
def test_an_effort_suits_any_model(thinks, effort, sent):
    script = Scripted(["ok"])
    script.info = replace(script.info, thinks=thinks)
    with serving(script) as server:
        assert whole(server, reasoning={"effort": effort}).reasoning.effort == sent
    assert script.requests[0].prompt.reasoning_effort == sent


def test_refused_by_name():
    cases = [
        ({"background": True}, "background"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"prompt": {"id": "p"}}, "prompt"),
        ({"tools": [{"type": "web_search"}]}, "web_search"),
        ({"tools": [{"type": "mcp", "server_label": "s"}]}, "mcp"),
        ({"tools": [WEATHER | {"async": True}]}, "tools[0].async"),
        ({"tools": [WEATHER | {"name": f"f{n}"} for n in range(513)]}, "512"),
        ({"tool_choice": {"type": "function", "name": "absent"}}, "absent"),
        ({"reasoning": {"mode": "pro"}}, "reasoning.mode"),
        ({"tools": [{"type": "namespace", "name": "n", "description": "a" * 65537}]}, "65,536"),
        ({"include": ["everything"]}, "everything"),
        ({"input": [{"type": "computer_call_output"}]}, "computer_call_output"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input[0].content[0].image_url"),
        ({"input": []}, "input"),
        ({"n": 2}, "n is"),
    ]
    with serving([]) as server:
        for fields, named in cases:
            response = post(server, **fields)
            assert (response.status_code, named in response.json()["error"]["message"]) == (400, True), response.text
