"""`reply.messages` has each file as the model saw it."""

import asyncio
import base64
import gc
import threading
import weakref
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.sdk.test_chat import BAD, GOOD, Receipt, png
from tests.tiny import tiny_checkpoint
from treadle import LLM, AsyncLLM, Document, Image, MediaError, StepLimitError, ToolCall
from treadle.testing import Scripted
from treadle.types import snapshots
from treadle_multimodal import MediaPolicy

RED, BLUE = png("red"), png("blue")
CALLS = {
    "chat": lambda llm, input: llm.chat(input),
    "second choice": lambda llm, input: llm.chat(input, n=2).choices[1],
    "stream": lambda llm, input: llm.stream(input).reply,
    "map": lambda llm, input: next(llm.map([input])),
    "run": lambda llm, input: llm.run(input),
    "run_stream": lambda llm, input: llm.run_stream(input).reply,
}


@pytest.fixture
def path(tmp_path):
    (tmp_path / "a.png").write_bytes(RED)
    return tmp_path / "a.png"


def first_file(messages):
    part = messages[0]["content"][0]
    url = part["file"]["file_data"] if part["type"] == "file" else part["image_url"]["url"]
    return base64.b64decode(url.partition(",")[2])


@pytest.mark.parametrize("call", CALLS)
def test_a_file_that_is_overwritten_later_stays_as_it_was(path, call):
    reply = CALLS[call](LLM(Scripted(["Red.", "Red."])), [path, "What colour?"])
    path.write_bytes(BLUE)
    assert first_file(reply.messages) == RED


@pytest.mark.parametrize("spelling", [str, lambda path: path.as_uri()])
def test_a_file_that_is_deleted_later_stays_too(path, spelling):
    reply = asyncio.run(AsyncLLM(Scripted(["Red."])).chat(Image(spelling(path))))
    path.unlink()
    assert first_file(reply.messages) == RED


def test_a_buffer_that_is_reused_later_stays_too():
    buffer = bytearray(RED)
    reply = LLM(Scripted(["Red."])).chat(Image(buffer))
    buffer[:] = BLUE
    assert first_file(reply.messages) == RED


def test_an_extraction_keeps_its_document(path):
    path.write_text("Mill. Total 4.50")
    reply = LLM(Scripted([{"shop": "Mill", "total": "4.50"}])).extract(path, schema=Receipt)
    path.write_text("Another")
    assert first_file(reply.messages) == b"Mill. Total 4.50"


def test_retries_and_later_steps_see_the_same_file(path):
    def script(*items):
        model = Scripted(items)
        submit = model.submit
        model.submit = lambda request: (path.write_bytes(BLUE), submit(request))[1]
        path.write_bytes(RED)
        return model

    def look():
        return "Done."

    LLM(model := script(BAD, GOOD)).chat(path, schema=Receipt)
    assert [first_file(request.messages) for request in model.requests] == [RED, RED]
    with pytest.raises(StepLimitError) as caught:
        LLM(script(ToolCall("look"))).run(path, tools=[look], max_steps=1)
    assert first_file(caught.value.messages) == RED


def test_past_the_budget_only_the_copies_of_changed_files_are_kept(path, tmp_path, monkeypatch):
    monkeypatch.setattr(snapshots, "BUDGET_BYTES", 6000)  # room for one
    same, later = tmp_path / "same.png", tmp_path / "later.png"
    same.write_bytes(RED)
    later.write_bytes(RED)

    def inputs():
        yield path
        path.write_bytes(BLUE)
        yield from (same, later, path)

    model = Scripted("abcd"[index] for index in range(4))
    replies = list(LLM(model).map(inputs()))
    copies = [weakref.ref(request.media[0].source) for request in model.requests]
    model.requests.clear()
    gc.collect()
    assert [copy() is not None for copy in copies] == [True, False, False, True]
    later.write_bytes(BLUE)
    assert [first_file(replies[index].messages) for index in (0, 1, 3)] == [RED, RED, BLUE]
    with pytest.raises(MediaError, match="has changed or gone since the model saw it"):
        _ = replies[2].messages


def test_a_file_too_large_to_copy_is_never_replaced_unseen(path, monkeypatch):
    monkeypatch.setattr(snapshots, "MAX_COPY_BYTES", 10)
    read_before, read_after = LLM(Scripted(["a", "b"])).map([path, path])
    assert first_file(read_before.messages) == RED
    path.write_bytes(BLUE + b"more")
    with pytest.raises(MediaError, match="has changed or gone"):
        _ = read_after.messages


@pytest.mark.parametrize("call", CALLS)
def test_a_file_that_the_policy_forbids_is_left_for_the_model_to_refuse(path, call):
    model = Scripted(["a", "b"])
    CALLS[call](LLM(model, media_policy=MediaPolicy(files=False)), path)
    assert model.requests[0].media[0].source == path


@pytest.fixture
def site():
    """Serves `body` at `url`, and counts the requests."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.requests += 1
            server.before_answer()
            self.send_response(200)
            self.end_headers()
            self.wfile.write(server.body)

        def log_message(self, *_): ...

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.body, server.requests = f"http://127.0.0.1:{server.server_port}/a", RED, 0
        server.before_answer = lambda: None
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def downloading(script, **policy):
    return LLM(Scripted(script), media_policy=MediaPolicy(**policy))


@pytest.mark.parametrize("call", CALLS)
def test_a_url_is_downloaded_once_and_stays_as_it_was(site, call):
    reply = CALLS[call](downloading(["Red.", "Red."]), Image(site.url))
    site.body = BLUE
    assert (first_file(reply.messages), site.requests) == (RED, 1)


def test_a_models_next_turn_reads_the_page_that_it_first_saw(site, tmp_path):
    tiny_checkpoint(tmp_path, tokenizer=True)
    site.body = b"Mill"
    with LLM(tmp_path, chat_template="{{ messages[0].content }}") as llm:
        reply = llm.chat(Document(site.url), max_tokens=1)
        site.body = b"Another"
        again = llm.chat(reply.messages[:1], max_tokens=1)
    assert (first_file(again.messages), site.requests) == (b"Mill", 1)


def test_an_extraction_keeps_its_download(site):
    site.body = b"Mill. Total 4.50"
    llm = LLM(Scripted([{"shop": "Mill", "total": "4.50"}] * 2))
    replies = [llm.extract(Document(site.url), schema=Receipt), *llm.extract_many([Document(site.url)], schema=Receipt)]
    site.body = b"Another"
    assert [first_file(reply.messages) for reply in replies] == [b"Mill. Total 4.50"] * 2


def test_the_policy_governs_the_download(site):
    message = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": site.url}}]}
    for llm, input in ((downloading("a", private_hosts=False), Image(site.url)), (downloading("a"), [message])):
        with pytest.raises(MediaError):
            llm.chat(input)
    LLM(Scripted("a")).chat(Image(site.url))  # with no policy, a scripted model needs no network
    assert site.requests == 0


def test_the_inputs_of_a_map_are_downloaded_side_by_side(site):
    site.before_answer = threading.Barrier(3, timeout=20).wait
    replies = downloading(["a", "b", "c"]).map(Image(site.url) for _ in range(3))
    assert [first_file(reply.messages) for reply in replies] == [RED] * 3


def test_a_download_past_the_budget_is_never_replaced_unseen(site, monkeypatch):
    monkeypatch.setattr(snapshots, "BUDGET_BYTES", 0)
    read_before, read_after = downloading(["a", "b"]).map([Image(site.url), Image(site.url)])
    assert first_file(read_before.messages) == RED
    site.body = BLUE
    with pytest.raises(MediaError, match="has changed or gone"):
        _ = read_after.messages
