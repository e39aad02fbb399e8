"""One program, in this process and against a server: the same answers and the same errors."""

import asyncio
import io
import json
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from typing import Literal

import numpy as np
import pytest
from pydantic import BaseModel

from tests.multimodal.samples import pdf, photo, saved, tone
from tests.sdk.cores.pooling.checkpoints import pooling, save_model, save_modules
from tests.sdk.reading.documents import read_media
from tests.sdk.server.serving import PATIENCE, Steered, eventually, serving
from tests.tiny import tiny_checkpoint
from treadle import LLM, AsyncLLM, Audio, Document, Image, ModelError, RequestError, ServerError, TreadleError, Video
from treadle.concurrency.flow import finish
from treadle.cores import Update, open_core
from treadle.cores.pooling import pooling_request
from treadle.cores.reading.media_text import ReadRequest
from treadle.cores.remote.requests import read_request, write_request
from treadle.cores.remote.wire import JOB_ROUTE
from treadle.cores.speech import speech_request
from treadle.intake import chat_request, text_request
from treadle.server.api.common.body import FieldError
from treadle.server.api.remote import JobBody
from treadle_multimodal import MediaPolicy
from treadle_types.events import TextEvent

KEY = "sesame"


class Verdict(BaseModel):
    colour: Literal["red", "green"]
    sure: bool


def paint(colour: Literal["red", "green"]):
    return f"painted {colour}"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folders = {name: tmp_path_factory.mktemp(name) for name in ("m", "embedder", "classifier", "ranker")}
    tiny_checkpoint(folders["m"], tokenizer=True, num_hidden_layers=1, max_position_embeddings=1024)
    save_model(folders["embedder"])
    save_modules(folders["embedder"], pooling(pooling_mode_mean_tokens=True))
    save_model(folders["classifier"], auto="AutoModelForSequenceClassification", id2label={0: "no", 1: "yes"})
    save_model(folders["ranker"], auto="AutoModelForSequenceClassification", num_labels=1)
    with ExitStack() as stack:
        sources = {**folders, "whisper": "openai/whisper-tiny"}
        stack.enter_context(pytest.MonkeyPatch.context()).setenv("TREADLE_READER", "none")
        cores = {name: stack.enter_context(closing(open_core(source))) for name, source in sources.items()}
        cores["listener"] = stack.enter_context(closing(open_core(folders["m"], transcriber="openai/whisper-tiny")))
        served = stack.enter_context(serving(cores["m"], cores, api_key=KEY, allow_sleep=True))
        served.cores = cores
        yield served


def outcome(program, llm):
    try:
        return program(llm)
    except (TreadleError, TypeError) as error:
        return error


def told(reply):
    """All of a reply but its cached tokens, which depend on what came before."""
    usage = reply.usage.prompt_tokens, reply.usage.completion_tokens
    logprobs = [(each.token, each.token_bytes, [top.token_id for top in each.top]) for each in reply.logprobs]
    choices = [(c.text, c.token_ids, c.finish_reason, list(c.confidence)) for c in reply.choices]
    choices += [(call.name, call.arguments) for call in reply.tool_calls]
    return choices, usage, logprobs, len(reply.prompt_logprobs)


def streamed(llm):
    with llm.stream("Go.", max_tokens=9, temperature=0) as stream:
        return "".join(event.text for event in stream), told(stream.reply)


SILENCE = Audio(tone(0.5) * 0, rate=16000)
CALL = {"tools": [paint], "tool_choice": "required", "parallel_tool_calls": False}
PROGRAMS = {
    "sampled": ("m", lambda llm: told(llm.chat("Go.", system="Be brief.", n=2, seed=1, max_tokens=6, top_logprobs=2))),
    "streamed": ("m", streamed),
    "typed": ("m", lambda llm: (llm.chat("Go.", schema=Verdict).parsed, told(llm.chat("Go.", schema=Verdict)))),
    "choices": ("m", lambda llm: told(llm.chat("Go.", choices=["é", "b"]))),
    "regex": ("m", lambda llm: told(llm.generate("Go.", regex="[ab]{3}", logit_bias={64: 5}))),
    "grammar": ("m", lambda llm: told(llm.chat("Go.", grammar='root ::= "x" ("1" | "2")'))),
    "call": ("m", lambda llm: told(llm.chat("Go.", **CALL))),
    "scored": ("m", lambda llm: told(llm.generate([5, 6, 7], max_tokens=1, temperature=0, prompt_logprobs=True))),
    "beams": ("m", lambda llm: told(llm.generate("Go.", beam_width=3, n=2, max_tokens=4))),
    "embedded prompt": ("m", lambda llm: told(llm.generate(np.eye(3, 96), max_tokens=3, temperature=0))),
    "document": ("m", lambda llm: told(llm.chat([Document(pdf("One", "Two"), pages=2)], max_tokens=2, seed=0))),
    "info": ("m", lambda llm: llm.info),
    "embed": ("embedder", lambda llm: llm.embed(["a cat", "dogs"], dimensions=8)),
    "per token": ("embedder", lambda llm: [rows.shape for rows in llm.embed(["a b", [5, 6, 7]], per_token=True)]),
    "classify": ("classifier", lambda llm: llm.classify(["good", ("a pair", "of texts")])),
    "rerank": ("ranker", lambda llm: llm.rerank("cats", ["a cat", "a dog", "tax"], top_n=2)),
    "transcribe": ("whisper", lambda llm: llm.transcribe(SILENCE, language="en").to_dict()),
    "transcriber": ("listener", lambda llm: llm.transcribe(SILENCE).to_dict()),
    "read": ("listener", lambda llm: read_media(finish(llm._session.core()), SILENCE)),
    "heard": ("listener", lambda llm: told(llm.chat([SILENCE], max_tokens=2, seed=0))),
}
MISTAKES = {
    "too long": ("m", lambda llm: llm.chat("word " * 1100)),
    "bad token": ("m", lambda llm: llm.generate([10**6])),
    "bad regex": ("m", lambda llm: llm.chat("Go.", regex="(")),
    "cut off": ("m", lambda llm: llm.chat("Go.", schema=Verdict, max_tokens=2).parsed),
    "cannot think": ("m", lambda llm: llm.chat("Go.", thinking=True)),
    "cannot see": ("m", lambda llm: llm.chat([Image(photo())])),
    "no file": ("m", lambda llm: llm.chat([Document("gone.pdf")])),
    "unknown keyword": ("m", lambda llm: llm.chat("Go.", heat=1)),
    "cannot embed": ("m", lambda llm: llm.embed(["a"])),
    "cannot hear": ("m", lambda llm: llm.transcribe(b"RIFF")),
    "cannot chat": ("embedder", lambda llm: llm.chat("Go.")),
    "cannot rerank": ("embedder", lambda llm: llm.classify(["a"])),
    "not a recording": ("whisper", lambda llm: llm.transcribe(b"not a recording")),
}


@pytest.mark.parametrize("case", [*PROGRAMS, *MISTAKES])
def test_both_ways(server, case):
    name, program = (PROGRAMS | MISTAKES)[case]
    here = outcome(program, LLM(server.cores[name]))
    with LLM(name, base_url=server.url, api_key=KEY) as llm:
        there = outcome(program, llm)
    assert isinstance(here, Exception) == (case in MISTAKES), here
    assert (type(there), str(there)) == (type(here), str(here))


def test_async_calls_at_once_share_connections(server):
    async def main():
        async with AsyncLLM("m", base_url=f"{server.url}/v1/", api_key=KEY) as llm:
            return [await asyncio.gather(*(llm.chat("Go.", max_tokens=3, seed=n) for n in range(8))) for _ in "ab"]

    first, second = asyncio.run(main())
    assert [reply.text for reply in first] == [reply.text for reply in second]


def test_sleep_and_wake(server):
    with LLM("m", base_url=server.url, api_key=KEY) as llm:
        before = llm.chat("Go.", max_tokens=3, temperature=0).text
        llm.sleep()
        with pytest.raises(ServerError, match="asleep"):
            llm.chat("Go.")
    with LLM("m", base_url=server.url, api_key=KEY) as llm:
        llm.wake()
        assert llm.chat("Go.", max_tokens=3, temperature=0).text == before


def test_what_stands_in_the_way_is_named(server, monkeypatch):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        for kind, cause, name, options in [
            (ServerError, "API key", "m", {"api_key": "wrong"}),
            (ModelError, "no model 'other'", "other", {}),
            (ModelError, "quantization='int4' was asked for", "m", {"quantization": "int4"}),
            (ServerError, "treadle serve", "m", {"base_url": f"{server.url}/elsewhere"}),
            (ServerError, "cannot reach", "m", {"base_url": f"http://127.0.0.1:{unused.getsockname()[1]}"}),
            (RequestError, "base_url", "m", {"base_url": "127.0.0.1:8000"}),
        ]:
            with pytest.raises(kind, match=cause):
                LLM(name, **{"base_url": server.url, "api_key": KEY, **options})
    monkeypatch.setenv("TREADLE_API_KEY", KEY)
    LLM("m", base_url=server.url, quantization=None, backend="native", max_context=1024).close()


def test_a_program_and_the_command_load_no_torch(server, tmp_path):
    (tmp_path / "s.json").write_text(json.dumps(Verdict.model_json_schema() | {"additionalProperties": False}))
    (tmp_path / "a.txt").write_text("Green, surely.")
    program = f"""
import sys, treadle, treadle.cli
where = dict(base_url={server.url!r}, api_key={KEY!r})
assert treadle.LLM("m", **where).chat([treadle.Document("a.txt")], schema=bool).parsed in (True, False)
assert treadle.LLM("m", **where).chat("Go.", regex="ab-c", stop="-", retries=0).error
assert treadle.LLM("embedder", **where).embed(["a"]).shape == (1, 48)
flags = ["-m", "m", "--base-url", where["base_url"], "--api-key", where["api_key"]]
assert treadle.cli.main(["extract", "a.txt", "--schema", "s.json", *flags]) == 0
assert "torch" not in sys.modules
"""
    ran = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    Verdict(**json.loads(ran.stdout)["data"])


def test_media_is_uploaded_once_with_its_options(tmp_path):
    (path := tmp_path / "a.png").write_bytes(png := saved(photo()))
    parts = [path, Image(io.BytesIO(png), detail="low"), Video(b"film", fps=2), Audio(b"talk", channels=["a", "b"])]
    with serving(["ok"], max_body=len(png) + 2000) as server, LLM("m", base_url=server.url) as llm:
        llm.chat(parts)
        with pytest.raises(RequestError, match="larger than the limit"):
            llm.chat([Image(bytes(4 << 20))])
    plain, image, video, audio = server.core.requests[0].media
    assert [item.source.data for item in (plain, image, video, audio)] == [png, png, b"film", b"talk"]
    assert (type(video), image.detail, video.fps, audio.channels) == (Video, "low", 2, ("a", "b"))


def test_leaving_closing_and_a_server_that_stops():
    def started(llm):
        stream = llm.stream("Go.")
        with ThreadPoolExecutor(1) as pool:
            first = pool.submit(next, stream)
            (job := server.core.next_job()).put(Update(0, [TextEvent("a")], [1]))
            assert first.result(PATIENCE).text == "a"
        return stream, job

    with serving(Steered()) as server:
        llm = LLM("m", base_url=server.url)
        stream, job = started(llm)
        stream.close()
        eventually(lambda: job.cancelled)
        stream, job = started(llm)
        llm.close()
        eventually(lambda: job.cancelled)
        with pytest.raises(ServerError, match="closed"):
            list(stream)
        llm = LLM("m", base_url=server.url)
        stream, job = started(llm)
        job.fail(ServerError("a step failed"))
        with pytest.raises(ServerError, match="a step failed"):
            list(stream)
    with pytest.raises(ServerError, match="cannot reach"):
        llm.chat("Go.")


def chat(*parts, **fields):
    turns = [{"$": "Turn", "role": "user", "parts": parts}]
    return {"$": "Request", "prompt": {"$": "Conversation", "turns": turns}, **fields}


@pytest.mark.parametrize(
    ("sent", "named"),
    [
        (chat({"$": "Image", "source": "a.png"}), "source"),
        (chat({"$": "Image", "source": {"$": "Content", "name": "a", "path": "a.png"}}), "path"),
        (chat({"$": "Image", "source": {"$": "Content", "name": "a", "data": 0}}), "index"),
        (chat("\ud800"), "parts"),
        (chat("a", sampling={"n": 129}), "128"),
        (chat("a", sampling={"temperature": float("nan")}), "temperature"),
        (chat("a", sampling={"adapter": "some/folder"}), "--adapter"),
        (chat("a", sampling={"heat": 1}), "heat"),
        (chat("a", shape={"schema": "str"}), "schema"),
        (chat("a", tool_choice="required"), "tool_choice"),
        (chat("a", newer_field=1), "newer_field"),
        ({"$": "Settings"}, "request"),
    ],
)
def test_the_server_trusts_nothing_that_it_is_sent(server, sent, named):
    body = json.dumps({"model": "m", "request": sent})
    response = server.http.post(JOB_ROUTE, content=body, headers={"X-Api-Key": KEY})
    assert response.status_code == 400 and named in response.json()["error"]["message"]


def places(node):
    for key, child in node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else ():
        yield node, key
        yield from places(child)


ODD = [None, True, -1, 2**70, 1.5, float("nan"), "", "\ud800", [], [[]], {}, {"$": []}, {"$": "Turn"}, {"$": "Image"}]
SAMPLES = [
    chat_request([Video(b"a", fps=1), Document(b"b", pages=1), "c"], schema=Verdict, thinking=5, stop="d", **CALL),
    text_request(np.eye(2), choices=["a"], logit_bias={1: 1}, prompt_logprobs=True),
    speech_request(Audio(b"a", channels=["b"]), language="en", prompt="c", temperature=0.5),
    pooling_request("classify", ["a", ("b", "c"), [1]], truncate=5),
    ReadRequest(Document(b"a", pages=1, password="b"), "scope"),
]


@pytest.mark.parametrize("sample", SAMPLES)
def test_any_value_anywhere_in_a_request_is_read_or_refused(sample):
    def read_body(body, data):
        body = JobBody.parse(body)
        return read_request(body.request, body.sizes, data)

    body, files = write_request(sample, MediaPolicy())
    body, data = json.loads(json.dumps(body)), memoryview(b"".join(files))
    assert write_request(read_body(body, data), MediaPolicy()) == write_request(sample, MediaPolicy())
    for node, key in list(places(body)):
        kept = node[key]
        for node[key] in ODD:
            with suppress(TreadleError, FieldError):
                read_body(body, data)
        node[key] = kept
