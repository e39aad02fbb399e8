"""The playground, in headless Chromium."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.server.serving import Steered, serving
from tests.speech.recordings import CLIPS
from treadle.cores import End, Update, open_core
from treadle_types.errors import MediaError
from treadle_types.events import ReasoningEvent, TextEvent, ToolCall

RECEIPT = Path(__file__).parents[2] / "examples/receipt.png"
HOSTILE = "<img src=x onerror=\"document.title='run'\"><b>bold</b> $HOME `id` \\n 'it' é🙂"
TICKET = {"customer": HOSTILE, "order": 12345678901234567890, "amount": 59.9, "topic": "billing"}


@contextmanager
def opened(browser, served, **options):
    """The page, which must raise no error, break no rule of its policy, and ask for nothing outside the server."""
    faults, urls = [], []
    with browser.new_context(**options) as context:
        page = context.new_page()
        page.set_default_timeout(20_000)
        page.on("pageerror", faults.append)
        page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        page.on("request", lambda request: urls.append(request.url))
        page.goto(served.url)
        page.wait_for_selector("#run:enabled")
        yield page
        assert page.title() == "Treadle playground"
    assert not faults
    assert all(url.removeprefix("blob:").startswith(served.url) for url in urls)


def wait_for_status(page, status):
    page.wait_for_selector(f"#status:text-is({json.dumps(status)})")


def run(page, status):
    page.click("#run")
    wait_for_status(page, status)


def fields(page):
    return [row.locator("> span").all_text_contents() for row in page.locator(".field").all()]


def output_of(shell, snippet, folder):
    environment = os.environ | {"TREADLE_API_KEY": "secret", "no_proxy": "*"}
    return subprocess.check_output([shell, "-c", snippet], cwd=folder, env=environment, text=True)


def test_the_page_allows_nothing_but_itself():
    with serving([], api_key="secret") as served:
        assert served.http.get("/").status_code == served.http.post("/playground/run", json={}).status_code == 401
        page = served.http.get("/", auth=("", "secret"))
    policy = page.headers["content-security-policy"]
    assert "default-src 'none'" in policy and "unsafe" not in policy and "secret" not in page.text


def test_an_object_streams_in_and_gets_its_confidence(browser):
    text = json.dumps(TICKET)
    cut, amount = text.index("bold"), text.index("59.9")
    with serving(Steered()) as served, opened(browser, served) as page:
        page.keyboard.press("Control+Enter")
        wait_for_status(page, "Reading")
        job = served.core.next_job()
        job.put(Update(0, [ReasoningEvent(HOSTILE)], [1]))
        job.put(Update(0, [TextEvent(text[:cut])], [2]))
        wait_for_status(page, "Writing")
        assert page.text_content("details .text") == HOSTILE
        assert fields(page) == [["customer", HOSTILE.partition("bold")[0]]]

        end = End("stop", 30, cached_tokens=16, certainty=[(amount, amount + 2, 0.42)])
        job.put(Update(0, [TextEvent(text[cut:])], [3, 4, 5], end=end), last=True)
        wait_for_status(page, "Valid")
        assert fields(page) == [
            [key, str(value), "42%" if key == "amount" else "100%"] for key, value in TICKET.items()
        ]
        assert page.locator("#result img, #result b").count() == 0
        figures = dict(zip(*(page.locator(f"#speed {tag}").all_text_contents() for tag in ("dt", "dd")), strict=True))
        assert float(figures["Tokens/s"]) > 0 and (figures["Prompt"], figures["Reply"]) == ("30 (16 cached)", "5")


def test_a_tool_loop_behind_an_api_key(browser):
    script = [ToolCall("get_weather", {"city": "Lisbon", "unit": "celsius"}), HOSTILE]
    credentials = {"username": "", "password": "secret"}
    with serving(script, api_key="secret") as served, opened(browser, served, http_credentials=credentials) as page:
        page.click("text=Tool call")
        run(page, "Waiting for tool results")
        assert fields(page) == [["city", "Lisbon"], ["unit", "celsius"]]
        page.get_by_label("Result of get_weather").fill("18 and sunny")
        page.click("text=Send results")
        wait_for_status(page, "Done")
        assert page.text_content("#result p.text:visible") == HOSTILE
        *_, call, result = served.core.requests[1].turns
        assert (result.call_id, result.parts) == (call.calls[0].id, ("18 and sunny",))


def test_the_snippets_make_the_same_request(browser, tmp_path):
    files = {"it's $a.png": RECEIPT.read_bytes(), "scan.pdf": b"%PDF-1.4\n", "call.wav": b"RIFF\0\0\0\0WAVEfmt "}
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    credentials = {"username": "", "password": "secret"}
    with (
        serving([TICKET] * 3, api_key="secret") as served,
        opened(browser, served, http_credentials=credentials) as page,
    ):
        page.set_input_files("#picker", [tmp_path / name for name in files])
        page.fill("#message", HOSTILE)
        page.click("text=System prompt")
        page.fill("#system", "Be\nbrief.")
        page.click("role=tab[name='Tools']")
        page.fill("#tools", '[{"name": "look", "parameters": {"type": "object", "additionalProperties": false}}]')
        page.fill("#temperature", "0.5")
        page.select_option("#thinking", "off")
        run(page, "Valid")
        for shell, pane in ((sys.executable, "#python"), ("sh", "#curl")):
            assert "billing" in output_of(shell, page.text_content(pane), tmp_path)
        asked = [
            (
                [(turn.role, [p if isinstance(p, str) else p.source.data for p in turn.parts]) for turn in one.turns],
                (one.tools, one.shape.node, one.sampling, one.prompt.thinking),
            )
            for one in served.core.requests
        ]
    assert asked[0] == asked[1] == asked[2]
    assert asked[0][0][-1][1][:3] == list(files.values())


def test_a_dropped_file_is_attached_and_can_be_removed(browser):
    with serving([]) as served, opened(browser, served) as page:
        page.click("text=Receipt")
        page.wait_for_selector("#files img")
        dragged = page.evaluate_handle("new DataTransfer()")
        dragged.evaluate("(data) => data.items.add(new File(['%PDF'], '<b>.pdf', {type: 'application/pdf'}))")
        page.dispatch_event("#message", "drop", {"dataTransfer": dragged})
        assert page.locator("#files a").all_text_contents() == ["receipt.png", "<b>.pdf"]
        page.get_by_label("Remove receipt.png").click()
        assert "<b>.pdf" in page.text_content("#python") and "receipt.png" not in page.text_content("#python")


def test_faults_are_shown(browser):
    with serving([MediaError(HOSTILE), {"customer": 1}, TICKET]) as served, opened(browser, served) as page:
        run(page, "Failed")
        assert page.text_content(".error") == HOSTILE
        page.click("#run")
        page.wait_for_selector(".error:has-text('invalid')")
        page.fill("#max_tokens", "3")
        run(page, "Cut off at the token limit")
        page.fill("#schema", "{")
        page.click("#run")
        assert page.text_content("#problem").startswith("Schema: ") and len(served.core.requests) == 3


def test_stopping_frees_the_work(browser):
    with serving(Steered()) as served, opened(browser, served) as page:
        page.click("#run")
        served.core.next_job()
        run(page, "Stopped")
        assert served.core.cancelled.wait(20)


@pytest.mark.slow
def test_a_speech_model_transcribes(browser):
    speech = {"ears": open_core("openai/whisper-tiny", quantization="int8")}
    with serving([], speech) as served, opened(browser, served) as page:
        page.select_option("#model", "ears")
        page.set_input_files("#picker", CLIPS / "train.opus")
        run(page, "Done")
        assert "take the train" in fields(page)[0][1] and page.is_hidden("#schema")
        for shell, pane in ((sys.executable, "#python"), ("sh", "#curl")):
            assert "take the train" in output_of(shell, page.text_content(pane), CLIPS)
