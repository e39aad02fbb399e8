"""Streamed answers and tool calls."""

import json

from tests.sdk.server.pages.playground.pages import (
    HOSTILE,
    TICKET,
    WEATHER,
    fields,
    run,
    texts,
    type_over,
    wait_for_status,
)
from treadle.cores import End, Update
from treadle_types.errors import ServerError
from treadle_types.events import ReasoningEvent, TextEvent


def type_a_result(page, text):
    page.click("text=Tool call")
    run(page, "Waiting for tool results")
    page.get_by_label("Result of get_weather").fill(text)


def test_an_object_streams_in_and_gets_its_confidence(page, served):
    text = json.dumps(TICKET)
    cut, amount = text.index("bold"), text.index("59.9")
    page.select_option("#model", "steered")
    run(page, "Reading")
    job = served.steered.next_job()
    job.put(Update(0, [ReasoningEvent(HOSTILE)], [1]))
    job.put(Update(0, [TextEvent(text[:cut])], [2]))
    wait_for_status(page, "Writing")
    assert page.text_content("details .text") == HOSTILE
    assert fields(page) == [["customer", HOSTILE.partition("bold")[0]]]

    end = End("stop", 30, cached_tokens=16, certainty=[(amount, amount + 2, 0.42)], notices=[HOSTILE])
    job.put(Update(0, [TextEvent(text[cut:])], [3, 4, 5], end=end), last=True)
    wait_for_status(page, "Valid")
    assert fields(page) == [[key, str(value), "42%" if key == "amount" else "100%"] for key, value in TICKET.items()]
    assert texts(page, ".notice") == [HOSTILE] and page.locator("#result img, #result b").count() == 0
    figures = dict(zip(texts(page, "#speed dt"), texts(page, "#speed dd"), strict=True))
    assert float(figures["Tokens/s"]) > 0 and (figures["Prompt"], figures["Reply"]) == ("30 (16 cached)", "5")


def test_stopping_frees_the_work_even_with_a_bad_number_in_the_form(page, served):
    served.steered.cancelled.clear()
    page.select_option("#model", "steered")
    page.click("#run")
    served.steered.next_job()
    page.fill("#temperature", "9")
    run(page, "Stopped")
    assert served.steered.cancelled.wait(20)


def test_a_tool_result_can_be_sent_again_until_it_is_answered(page, model):
    model.answer(WEATHER, ServerError("the model fell over"), "It is very warm", HOSTILE)
    type_a_result(page, "18 and sunny")
    assert fields(page) == [["city", "Lisbon"], ["unit", "celsius"]]
    page.click("text=Send results")
    wait_for_status(page, "Failed")
    for limit, status in (("0", "Failed"), ("2", "Cut off at the token limit"), ("99", "Done")):
        type_over(page, "#max_tokens", limit)
        page.click("text=Send results")
        wait_for_status(page, status)
    assert texts(page, "#result p:visible") == [HOSTILE] and page.is_hidden("text=Send results")
    _, call, result = model.requests[-1].turns
    assert (result.call_id, result.parts) == (call.calls[0].id, ("18 and sunny",))


def test_ctrl_enter_sends_a_typed_result_wherever_the_focus_is(page, model):
    model.answer(WEATHER, WEATHER, "Warm")
    type_a_result(page, "18")
    page.keyboard.press("Control+Enter")
    page.locator(".waiting:nth-of-type(2) input").fill("19")
    page.click("#status")
    page.keyboard.press("Control+Enter")
    wait_for_status(page, "Done")
    assert [turn.parts for turn in model.requests[-1].turns if turn.role == "tool"] == [("18",), ("19",)]


def test_after_an_edit_the_snippets_drop_the_old_turns(page, model):
    model.answer(WEATHER, "Warm", "Cold")
    type_a_result(page, "18 and sunny")
    page.click("text=Send results")
    wait_for_status(page, "Done")
    assert all("18 and sunny" in snippet for snippet in texts(page, "#python, #curl"))
    page.fill("#message", "And Oslo?")
    assert all("Oslo" in snippet and "sunny" not in snippet for snippet in texts(page, "#python, #curl"))
    run(page, "Done")
    assert [turn.parts for turn in model.requests[-1].turns] == [("And Oslo?",)]


def test_a_result_answers_the_message_that_made_the_call(page, model):
    model.answer(WEATHER, "Warm")
    type_a_result(page, "18 and sunny")
    page.fill("#message", "And Oslo?")
    page.click("text=Send results")
    wait_for_status(page, "Done")
    assert "Lisbon" in model.requests[-1].turns[0].parts[0] and "sunny" not in page.text_content("#python")
