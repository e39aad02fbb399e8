"""`treadle serve --replicas` on a real Ray, with a tiny model."""

import base64
import json
import os
import re
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import anthropic
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from tests.sdk.cluster.offline import offline, until
from tests.sdk.cores.speech.recordings import CLIPS, clip, close_to, pcm
from tests.sdk.server.serving import Served, interruptible
from treadle import LLM, ServerError
from treadle_multimodal.audio import open_audio

pytestmark = pytest.mark.slow
psutil = pytest.importorskip("psutil")
pytest.importorskip("ray")

KEY = "secret"
SERVE = [sys.executable, "-m", "treadle", "serve"]
LISTENERS = "import psutil; [print(c.pid, c.laddr.ip) for c in psutil.net_connections() if c.status == 'LISTEN']"
# `ray start` joins no second node to a cluster that stays on loopback. These end with their network.
NODES = """
import signal
from ray.cluster_utils import Cluster

cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 0, "include_dashboard": False})
cluster.add_node(num_cpus=2)
print("address", cluster.address, flush=True)
signal.pause()
"""
ENDLESS = {"max_tokens": 8000, "extra_body": {"ignore_eos": True}}


class Cluster(Served):
    def __init__(self, url, model, network, process):
        super().__init__(url)
        self.model, self.network, self.process = model, network, process
        self.client.api_key = KEY
        self.http.headers["authorization"] = f"Bearer {KEY}"

    def say(self, *texts, **fields):
        """The replica that answered, and its answer."""
        messages = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
        create = self.client.chat.completions.with_raw_response.create
        raw = create(model=self.model, messages=messages, **{"max_tokens": 4} | fields)
        return raw.headers["x-treadle-replica"], raw.parse()

    def by_replica(self, name):
        found = {}
        for family in text_string_to_metric_families(self.http.get("/metrics").text):
            for sample in family.samples:
                replica = sample.labels["replica"]
                found[replica] = found.get(replica, 0) + (sample.value if sample.name == name else 0)
        return found

    def replicas(self):
        return set(self.by_replica(""))

    def kill(self, deployment):
        pid = min(pid for pid, line in self.network.processes().items() if f":treadle:{deployment}" in line)
        os.kill(pid, signal.SIGKILL)


def two_machines():
    """A head that runs no model, and a worker. Gives the environment in which to join them."""
    environment = os.environ | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_AUTH_MODE": "token"}
    environment["RAY_USAGE_STATS_ENABLED"] = "0"
    nodes = subprocess.Popen([sys.executable, "-c", NODES], env=environment, stdout=subprocess.PIPE, text=True)
    address = next(line.split()[1] for line in nodes.stdout if line.startswith("address "))
    return environment | {"RAY_ADDRESS": address}


@contextmanager
def running(folder, model, *flags, joining=False):
    with offline() as network, started(network, two_machines() if joining else None, folder, model, *flags) as cluster:
        yield cluster
    cluster.process.wait()


@contextmanager
def started(network, environment, folder, model, *flags):
    log = folder / "log"
    command = [*SERVE, model, *flags, "--api-key", KEY, "--data-folder", "data"]
    with log.open("w") as file:
        process = interruptible(command, cwd=folder, env=environment, stdout=file, stderr=file, start_new_session=True)
        until(lambda: process.poll() is not None or "treadle: serving" in log.read_text(), 300)
        assert process.poll() is None, log.read_text()
        cluster = Cluster(re.search(r"serving .* at (http://\S+)/v1", log.read_text())[1], model, network, process)
        try:
            yield cluster
        finally:
            cluster.close()
            print(log.read_text())


class TestTwoReplicas:
    @pytest.fixture(scope="class")
    @staticmethod
    def cluster(tmp_path_factory, model, whisper):
        flags = ("--replicas", "2", "--allow-sleep", "--max-body-mib", "2")
        with running(tmp_path_factory.mktemp("two"), model, whisper, *flags) as cluster:
            yield cluster

    def test_it_listens_on_loopback_and_reports_no_usage(self, cluster):
        """Serve binds one port of each replica to every interface, and there it asks for the token."""
        processes = cluster.network.processes()
        inside = subprocess.run([sys.executable, "-c", LISTENERS], capture_output=True, check=True, text=True).stdout
        listening = [line.split() for line in inside.splitlines()]
        exposed = [processes[int(pid)] for pid, address in listening if not address.endswith(("127.0.0.1", "::1"))]
        assert len(listening) > 8 and len(exposed) <= 4 and all("ServeReplica" in line for line in exposed), exposed
        (raylet,) = (psutil.Process(pid).environ() for pid in processes if psutil.Process(pid).name() == "raylet")
        assert (raylet["RAY_USAGE_STATS_ENABLED"], raylet["RAY_AUTH_MODE"]) == ("0", "token")

    def test_both_answer_as_one_process_does(self, cluster, model):
        with LLM(model) as llm:
            expected = [llm.chat(f"Count to {n}", temperature=0, max_tokens=4).text for n in range(20)]
        answers = [cluster.say(f"Count to {n}", temperature=0) for n in range(20)]
        assert [answer.choices[0].message.content for _, answer in answers] == expected
        assert {replica for replica, _ in answers} == cluster.replicas() and len(cluster.replicas()) == 2
        _, chunks = cluster.say("Count to 3", temperature=0, stream=True)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected[3]

    def test_refusals_are_the_apps_own(self, cluster):
        for path in ("/v1/models", "/metrics", "/v1/files"):
            assert cluster.http.get(path, headers={"authorization": ""}).json()["error"]["code"] == "invalid_api_key"
        assert cluster.http.get("/health", headers={"authorization": ""}).json() == {"status": "ok"}
        route = "/v1/chat/completions"
        assert cluster.http.post(route, content=b"{").status_code == 400
        assert cluster.http.post(route, content=b" " * (3 << 20)).status_code == 413
        assert cluster.http.post(route, content=iter([b" " * (1 << 20)] * 3)).status_code == 413
        assert cluster.http.get("/docs", headers={"x-request-id": "mine"}).headers["x-request-id"] == "mine"

    def test_a_second_turn_finds_its_prefix(self, cluster, model):
        """Each conversation has its own first words, so only the replica that had its first turn can have them."""
        claude = anthropic.Anthropic(base_url=cluster.url, api_key=KEY, max_retries=0)
        with LLM(model, base_url=cluster.url, api_key=KEY) as remote:
            for n in range(6):
                chat, response, message, ours = (f"{api} {n}: " + "a long story " * 60 for api in "wxyz")
                cluster.say(chat)
                assert cluster.say(chat, "Yes", "Go on")[1].usage.prompt_tokens_details.cached_tokens > 150

                asked = {"model": model, "max_output_tokens": 16}
                first = cluster.client.responses.create(input=response, **asked)
                second = cluster.client.responses.create(input="Go on", previous_response_id=first.id, **asked)
                assert second.usage.input_tokens_details.cached_tokens > 150

                marked = [{"type": "text", "text": message, "cache_control": {"type": "ephemeral"}}]
                claude.messages.create(model=model, max_tokens=4, messages=[{"role": "user", "content": marked}])
                turns = [{"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate([message, *"ab"])]
                assert (
                    claude.messages.create(model=model, max_tokens=4, messages=turns).usage.cache_read_input_tokens
                    > 150
                )

                earlier = remote.chat(ours, max_tokens=4).messages
                assert (
                    remote.chat([*earlier, {"role": "user", "content": "On"}], max_tokens=4).usage.cached_tokens > 150
                )

    def test_what_one_stores_the_other_has(self, cluster, model):
        client, content = cluster.client, os.urandom(700_000)
        response = client.responses.create(model=model, input="Hello", max_output_tokens=16)
        file = client.files.create(file=("a.bin", content), purpose="user_data")
        for path, expected in (
            (f"/v1/responses/{response.id}", response.id.encode()),
            (f"/v1/files/{file.id}/content", content),
        ):
            answers = [cluster.http.get(path) for _ in range(20)]
            assert all(expected in answer.content for answer in answers)
            assert len({answer.headers["x-treadle-replica"] for answer in answers}) == 2
        client.files.delete(file.id)
        with pytest.raises(openai.NotFoundError, match="there is no file"):
            client.files.retrieve(file.id)
        with pytest.raises(openai.NotFoundError, match="no stored response"):
            client.responses.create(model=model, input="Hello", previous_response_id="resp_none")

    def test_speech_by_upload_and_by_websocket(self, cluster, whisper):
        heard = cluster.client.audio.transcriptions.create(model=whisper, file=CLIPS / "train.opus")
        assert close_to(heard.text, "train")
        url = cluster.url.replace("http", "ws") + "/v1/realtime"
        with pytest.raises(InvalidStatus, match="401"):
            connect(url, proxy=None)
        with cluster.client.realtime.connect(model=whisper) as connection:
            connection.session.update(session={"type": "transcription", "audio": {"input": {"turn_detection": None}}})
            sound = pcm(open_audio(clip("window")).samples(24000))
            for at in range(0, len(sound), 4800):
                connection.input_audio_buffer.append(audio=base64.b64encode(sound[at : at + 4800]).decode())
            connection.input_audio_buffer.commit()
            done = next(event for event in connection if event.type.endswith(("transcription.completed", "error")))
        assert close_to(done.transcript, "window")

    def test_a_client_that_goes_ends_its_work(self, cluster):
        _, chunks = cluster.say("For ever", stream=True, **ENDLESS)
        next(chunks)
        before = sum(cluster.by_replica("treadle_forward_passes_total").values())
        assert sum(cluster.by_replica("treadle_requests_running").values()) == 1
        chunks.close()
        until(lambda: not sum(cluster.by_replica("treadle_requests_running").values()))
        assert sum(cluster.by_replica("treadle_forward_passes_total").values()) - before < 4000

    def test_sleep_reaches_every_replica(self, cluster, model):
        assert cluster.http.post("/sleep").json() == {"is_sleeping": True}
        assert {cluster.post(model=model, prompt_cache_key=str(n)).status_code for n in range(12)} == {503}
        assert cluster.http.post("/wake_up").json() == {"is_sleeping": False}
        assert len({cluster.say(f"Awake {n}")[0] for n in range(20)}) == 2

    def test_one_is_killed_under_load(self, cluster, model):
        claude = anthropic.Anthropic(base_url=cluster.url, api_key=KEY, max_retries=0)
        before, over = cluster.replicas(), threading.Event()
        keys = {cluster.say("Hello", prompt_cache_key=str(n))[0]: str(n) for n in range(20)}
        clients = {
            "chat": lambda key: cluster.say("Hello", stream=True, prompt_cache_key=key, **ENDLESS)[1],
            "responses": lambda key: cluster.client.responses.create(
                model=model, input="Hello", stream=True, prompt_cache_key=key, extra_body={"ignore_eos": True}
            ),
            "messages": lambda key: claude.messages.create(
                model=model,
                messages=[{"role": "user", "content": "Hello"}],
                stream=True,
                extra_headers={"x-session-id": keys_by_header[key]},
                **ENDLESS,
            ),
        }
        by_header = {cluster.say("Hello", extra_headers={"x-session-id": str(n)})[0]: str(n) for n in range(20)}
        keys_by_header = {keys[replica]: by_header[replica] for replica in keys}

        def follow(stream):
            with stream:
                try:
                    for _ in stream:
                        if over.is_set():
                            return "went on"
                except (openai.APIError, anthropic.APIError) as error:
                    return error

        with ThreadPoolExecutor(16) as threads:
            try:
                streams = [threads.submit(follow, start(key)) for key in keys.values() for start in clients.values()]
                cluster.kill("Replica")
                until(lambda: sum(stream.done() for stream in streams) >= len(clients))
                (survivor,) = {cluster.say(f"Later {n}")[0] for n in range(6)} & before
            finally:
                over.set()
        outcomes = [stream.result() for stream in streams]
        lost = [outcome for outcome in outcomes if outcome != "went on"]
        assert len(lost) == len(clients) and all("replica that had this request has died" in str(e) for e in lost), lost
        until(lambda: len(cluster.replicas()) == 2)
        assert cluster.replicas() & before == {survivor}
        assert len({cluster.say(f"Again {n}")[0] for n in range(20)}) == 2

    def test_a_batch_gives_each_row_once_though_a_replica_and_the_store_die(self, cluster, model):
        client, names = cluster.client, [f"row-{n}" for n in range(160)]
        body = {"model": model, "max_tokens": 60, "ignore_eos": True}
        rows = ({"custom_id": n, "url": "/v1/completions", "body": body | {"prompt": n}} for n in names)
        file = client.files.create(file=("in.jsonl", "\n".join(map(json.dumps, rows)).encode()), purpose="batch")
        batch = client.batches.create(input_file_id=file.id, endpoint="/v1/completions", completion_window="24h")
        until(lambda: all(cluster.by_replica("treadle_requests_running").values()))
        cluster.kill("Replica")
        until(lambda: client.batches.retrieve(batch.id).request_counts.completed > 32)
        cluster.kill("Store")
        patient = client.with_options(max_retries=5)
        until(lambda: patient.batches.retrieve(batch.id).status == "completed")
        batch = client.batches.retrieve(batch.id)
        assert (batch.request_counts.completed, batch.usage.output_tokens) == (160, 160 * 60)
        lines = client.files.content(batch.output_file_id).text.splitlines()
        assert [json.loads(line)["custom_id"] for line in lines] == names

    def test_ctrl_c_leaves_no_process(self, cluster):
        next(cluster.say("For ever", stream=True, **ENDLESS)[1])
        os.killpg(cluster.process.pid, signal.SIGINT)
        assert cluster.process.wait(60) == 130
        assert cluster.network.left_behind() == {}


def test_on_a_running_cluster_load_adds_a_replica_and_sigterm_drains(tmp_path, model):
    flags = ("--replicas", "1", "--max-replicas", "2", "--max-sequences", "8")
    with running(tmp_path, model, *flags, joining=True) as cluster, ThreadPoolExecutor(8) as threads:
        with LLM(model, base_url=cluster.url, api_key=KEY) as remote:
            stream = remote.stream("For ever", max_tokens=8000, ignore_eos=True)
            whole = threads.submit(cluster.say, "For ever", **ENDLESS)
            until(lambda: next(stream) and sum(cluster.by_replica("treadle_requests_running").values()) == 2)
            cluster.kill("Replica")
            with pytest.raises(ServerError, match="has died"):
                list(stream)
        with pytest.raises(openai.InternalServerError, match=r"503.*has died"):
            whole.result()
        cluster.say("This waits for the only replica to come back")

        grown = threading.Event()

        def press(n):
            while not grown.is_set():
                cluster.say(f"Press {n}", **ENDLESS | {"max_tokens": 200})

        pressing = [threads.submit(press, n) for n in range(6)]
        try:
            until(lambda: len(cluster.replicas()) == 2)
        finally:
            grown.set()
        assert [each.result() for each in pressing] == [None] * 6

        asked = {"max_output_tokens": 1500, "extra_body": {"ignore_eos": True}}
        events = cluster.client.responses.create(model=model, input="Last", stream=True, **asked)
        cluster.process.terminate()
        assert list(events)[-1].response.usage.output_tokens == 1500
        assert cluster.process.wait(60) == 0
        until(lambda: not any(":treadle:" in line for line in cluster.network.processes().values()))


def test_a_long_drain_stores_its_response_and_the_next_run_has_it_on_the_same_port(tmp_path, model):
    """The second run's ranks are placed by Ray too, on the cores that its replica must leave them."""
    with offline() as network:
        environment = two_machines()
        split = ("--replicas", "1", "--pipeline-parallel", "2")
        with started(network, environment, tmp_path, model, *split) as cluster:
            another = [*SERVE, model, "--replicas", "1", "--port", "8001"]
            refused = subprocess.run(another, env=environment, capture_output=True, text=True, timeout=120)
            assert refused.returncode == 2 and "Ray Serve already runs" in refused.stderr

            rank = psutil.Process(min(pid for pid, line in network.processes().items() if "parallel.process" in line))
            rank.suspend()
            events = cluster.client.responses.create(model=model, input="Last", stream=True, max_output_tokens=16)
            cluster.process.terminate()
            until(lambda: cluster.http.get("/health").status_code != 200)
            time.sleep(6)  # by when Serve would have ended an idle store
            assert cluster.post(model=model).json()["error"]["code"] == "shutting_down"
            rank.resume()
            last = list(events)[-1].response
            assert cluster.process.wait(60) == 0
        assert (tmp_path / "data" / "store.sqlite").exists()

        with started(network, environment, tmp_path, model, *split, "--placement", "ray") as cluster:
            assert cluster.client.responses.retrieve(last.id).usage == last.usage
            _, chunks = cluster.say("For ever", stream=True, **ENDLESS)
            next(chunks)
            os.killpg(cluster.process.pid, signal.SIGINT)
            with pytest.raises(openai.APIError, match="shutting down"):
                list(chunks)
            assert cluster.process.wait(60) == 130
        until(lambda: not any(re.search("Serve|parallel.process", line) for line in network.processes().values()))
