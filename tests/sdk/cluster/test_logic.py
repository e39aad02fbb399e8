"""What replicas and stages rest on, with no cluster."""

import json
import pickle
import shlex
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import anthropic
import openai
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

import treadle.cluster
from tests.sdk.server.serving import HELLO, eventually, serving
from treadle import Image, RequestError, TreadleError
from treadle.cli import main
from treadle.cluster.serve.affinity import conversation_key
from treadle.cluster.serve.broadcast import merge_responses
from treadle.cluster.serve.failures import error_messages
from treadle.cluster.sizing import ReplicaSizing, size_replicas
from treadle.cores.remote.requests import write_request
from treadle.cores.remote.wire import JOB_ROUTE, MODEL_ROUTE, READ_ROUTE, Failure, read_event
from treadle.flags.arguments import parse
from treadle.intake import chat_request
from treadle.server.http.errors import HttpError
from treadle.server.store import responses
from treadle.server.store.database import Database
from treadle_multimodal import MediaPolicy

CHAT, LOST = "/v1/chat/completions", HttpError(503, "it has died", "replica_lost")
LATER = [{"role": "assistant", "content": "Yes"}, {"role": "user", "content": "Go on"}]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("serve m --port 0 --replicas 2", "--replicas needs Ray: install treadle[ray]"),
        ("extract a.txt --schema s.json -o out --ray", "--ray needs Ray: install treadle[ray]"),
        ("serve m --max-replicas 2", "--max-replicas needs --replicas"),
        ("serve m --replicas 3 --max-replicas 2", "--max-replicas is less than --replicas"),
        ("extract a.txt --schema s.json --replica-gpus 1", "--replica-gpus needs --ray"),
    ],
)
def test_flags_are_refused_in_one_line(words, cause, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.chdir(tmp_path)
    Path("s.json").write_text('{"type": "object"}')
    assert main(words.split()) == 2
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1) and cause in err
    assert [path.name for path in tmp_path.iterdir()] == ["s.json"]


def test_a_stage_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(TreadleError, match=r"treadle.cluster.extract needs Ray: install treadle\[ray\]"):
        _ = treadle.cluster.extract


def test_a_conversation_keeps_its_name_and_others_have_their_own():
    def first(text, url="a.png", **more):
        parts = [{"type": "text", "text": text, **more}, {"type": "image_url", "image_url": {"url": url}}]
        return [{"role": "system", "content": "Be brief"}, {"role": "user", "content": parts}]

    name = conversation_key(CHAT, {"messages": first("Hi", cache_control={"type": "ephemeral", "ttl": "1h"})})
    assert name == conversation_key(CHAT, {"messages": first("Hi") + LATER, "temperature": 1})
    others = [{"messages": first("Ho")}, {"messages": first("Hi", "b.png")}]
    others.append({"messages": first("Hi"), "prompt_cache_key": "mine"})
    assert len({name, *(conversation_key(CHAT, body) for body in others)}) == 4
    for body in ({}, {"messages": 3}, {"messages": [None, {"role": "user"}]}, {"request": {"prompt": []}}):
        assert conversation_key(CHAT, body) is conversation_key(JOB_ROUTE, body) is None


def test_the_remote_sdks_conversations_are_told_apart_by_their_first_file():
    def name(*files):
        turns = [{"role": "user", "content": [Image(file), "What is this?"]} for file in files]
        body, _ = write_request(chat_request([turns[0], *(LATER[:1] + turns[1:] if turns[1:] else [])]), MediaPolicy())
        return conversation_key(JOB_ROUTE, json.loads(json.dumps(body)))

    assert name(b"one") == name(b"one", b"second") != name(b"another")


def test_a_stored_conversation_has_the_name_of_its_first_request():
    with serving(["Yes", "More"]) as served:
        first = served.client.responses.create(model="m", input="Hi")
        second = served.client.responses.create(model="m", input="Go on", previous_response_id=first.id)
        opening = served.server.service.database._run("BEGIN", lambda db: responses.opening(db, "", second.id))
    assert conversation_key("/v1/responses", {"input": opening}) == conversation_key("/v1/responses", {"input": "Hi"})


def test_all_work_on_the_store_can_be_sent_to_another_process(monkeypatch):
    cloudpickle = pytest.importorskip("cloudpickle")  # which librosa brings, and Ray has a copy of
    transact, refused = Database.transact, []

    async def sent(self, begin, work):
        def copy(value):
            try:
                return pickle.loads(cloudpickle.dumps(value))
            except Exception as error:
                refused.append(error)
                return value

        return copy(await transact(self, begin, copy(work)))

    monkeypatch.setattr(Database, "transact", sent)
    with serving(["Yes"] * 3) as served:
        client = served.client
        first = client.responses.create(model="m", input="Hi")
        client.responses.create(model="m", input="Go on", previous_response_id=first.id)
        client.responses.input_items.list(client.responses.retrieve(first.id).id)
        client.responses.delete(first.id)
        row = json.dumps({"custom_id": "a", "url": CHAT, "body": {"messages": HELLO}})
        file = client.files.create(file=("in.jsonl", row.encode()), purpose="batch")
        batch = client.batches.create(input_file_id=file.id, endpoint=CHAT, completion_window="24h")
        eventually(lambda: client.batches.retrieve(batch.id).status == "completed")
        client.files.content(client.batches.list().data[0].output_file_id)
        client.files.delete(client.files.list().data[0].id)
    assert refused == []


@pytest.mark.parametrize("begun", [False, True])
def test_each_client_raises_a_lost_replicas_error(begun):
    stream = {"type": "http.response.start", "status": 200, "headers": [(b"content-type", b"text/event-stream")]}

    def words(path):
        messages = error_messages(LOST, {"type": "http", "path": path, "headers": []}, stream if begun else None)
        return stream if begun else messages[0], messages[-1]["body"]

    class Lost(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["content-length"]))
            head, body = words(self.path)
            self.send_response_only(head["status"])
            for name, value in head["headers"]:
                self.send_header(name.decode(), value.decode())
            self.end_headers()
            self.wfile.write(body)

    with HTTPServer(("127.0.0.1", 0), Lost) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        ours = openai.OpenAI(base_url=f"{url}/v1", api_key="k", max_retries=0)
        theirs = anthropic.Anthropic(base_url=url, api_key="k", max_retries=0)
        for create, fields in (
            (ours.chat.completions.create, {"messages": HELLO}),
            (ours.responses.create, {"input": "Hi"}),
            (theirs.messages.create, {"messages": HELLO, "max_tokens": 1}),
        ):
            threading.Thread(target=server.handle_request, daemon=True).start()
            with pytest.raises((openai.APIError, anthropic.APIError), match="it has died"):
                list(create(model="m", stream=True, **fields))
    for route in (JOB_ROUTE, MODEL_ROUTE, READ_ROUTE):
        assert not begun or read_event(words(route)[1]) == Failure("ServerError", "it has died")


def test_a_download_is_cut_and_a_websocket_is_closed_with_an_error():
    scope = {"type": "http", "path": "/v1/files/a/content", "headers": []}
    assert error_messages(LOST, scope, {"type": "http.response.start", "headers": []}) == []
    event, close = error_messages(LOST, scope | {"type": "websocket"}, {"type": "websocket.accept"})
    assert (json.loads(event["text"])["error"]["code"], close["code"]) == ("replica_lost", 1013)


def test_the_replicas_answers_are_gathered():
    def answer(name, body, status=200):
        return {"status": status, "headers": [(b"content-length", b"1"), (b"x-treadle-replica", name)]}, body

    with serving(["Yes"]) as served:
        idle = served.http.get("/metrics").content
        served.create()
        used = served.http.get("/metrics").content
    head, body = merge_responses("/metrics", [answer(b"a", idle), answer(b"b", used)])
    families = list(text_string_to_metric_families(body.decode()))
    assert len({family.name for family in families}) == len(families) and b"content-length" not in dict(head["headers"])
    (requests,) = (family.samples for family in families if family.name == "treadle_requests")
    assert [(sample.labels["replica"], sample.value) for sample in requests if sample.value] == [("b", 1)]
    mixed = [answer(b"a", b"stuck", 503), answer(b"b", b"ok")]
    assert (merge_responses("/health", mixed)[1], merge_responses("/sleep", mixed)[1]) == (b"ok", b"stuck")
    assert b"true" in merge_responses("/is_sleeping", [answer(b"a", b"false"), answer(b"b", b"true")])[1]


CPUS, GPUS = [{"CPU": 16}, {"CPU": 16}, {}], [{"CPU": 32, "GPU": 4}] * 2


@pytest.mark.parametrize(
    ("machines", "options", "given", "spare", "expected"),
    [
        (CPUS, {}, (None, None, None), 0, ReplicaSizing(2, 16, 0, 16)),
        (CPUS, {}, (None, None, None), 1, ReplicaSizing(2, 15, 0, 16)),
        (CPUS, {}, (5, None, None), 0, ReplicaSizing(5, 5, 0, 5)),
        (CPUS, {}, (2, 4, None), 0, ReplicaSizing(2, 4, 0, 4)),
        ([{"CPU": 2}], {}, (3, None, None), 0, ReplicaSizing(3, 0.66, 0, 1)),
        ([{}], {}, (1, None, None), 0, ReplicaSizing(1, 1, 0, 1)),
        (GPUS, {}, (None, None, None), 0, ReplicaSizing(8, 1, 1, 8)),
        (GPUS, {"tensor_parallel": 2}, (None, None, None), 0, ReplicaSizing(4, 1, 2, 16)),
        (GPUS, {"device": "cpu"}, (None, None, None), 0, ReplicaSizing(2, 32, 0, 32)),
        (CPUS, {"placement": "ray"}, (2, None, None), 0, ReplicaSizing(2, 0, 0, 16)),
        (GPUS, {"placement": "ray"}, (2, None, None), 0, ReplicaSizing(2, 0, 0, 32)),
    ],
)
def test_shares(machines, options, given, spare, expected):
    assert size_replicas(options, *given, spare=spare, machines=machines) == expected


@pytest.mark.parametrize(
    ("given", "cause"),
    [((2, None, 1), "2 replicas need 2 GPUs"), ((3, 1, 0), "3 cores"), ((1, 1.5, 0), "whole"), ((0, 1, 0), "replicas")],
)
def test_a_share_that_would_wait_for_ever_is_refused(given, cause):
    with pytest.raises(RequestError, match=cause):
        size_replicas({}, *given, must_fit=True, machines=[{"CPU": 2, "GPU": 1}])


def test_a_cluster_that_must_grow_first_is_told_so(caplog):
    size_replicas({}, 2, 1, None, machines=[{"CPU": 2}])
    assert not caplog.text
    size_replicas({}, 2, 1, 1, machines=[{"CPU": 2}])
    assert "2 replicas need 2 GPUs, and the cluster has 0" in caplog.text


@pytest.mark.slow
def test_what_an_application_or_a_stage_would_drop_is_refused():
    pytest.importorskip("ray")
    for flag in ("--port 9000", "--host=127.0.0.1"):
        with pytest.raises(RequestError, match=f"{flag[:6]} does not apply"):
            treadle.cluster.application({"command": f"m {flag}"})
    for name, value in {"n": 2, "tools": [len], "logprobs": True, "top_logprobs": 2}.items():
        with pytest.raises(RequestError, match=f"^{name} does not apply to a dataset"):
            treadle.cluster.extract(None, "m", schema={"type": "object"}, text="note", **{name: value})


def test_the_manifests_command_fits_its_workers():
    spec = next(yaml.safe_load_all((Path(__file__).parents[3] / "deploy/kuberay.yaml").read_text()))["spec"]
    (app,) = yaml.safe_load(spec["serveConfigV2"])["applications"]
    args = parse(["serve", *shlex.split(app["args"]["command"])])
    (group,) = spec["rayClusterConfig"]["workerGroupSpecs"]
    limits = group["template"]["spec"]["containers"][0]["resources"]["limits"]
    assert (args.replica_cpus, args.replica_gpus) == (limits["cpu"], limits["nvidia.com/gpu"])
    assert (args.replicas, args.max_replicas) == (group["minReplicas"], group["maxReplicas"])


def test_kubernetes_own_port_variable_is_not_ours(monkeypatch):
    monkeypatch.setenv("TREADLE_PORT", "tcp://10.0.0.1:8000")
    assert parse(["serve", "m"]).port == 8000
