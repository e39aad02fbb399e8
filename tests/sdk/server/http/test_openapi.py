"""The OpenAPI document, its page, and schemathesis over all of it."""

import re
from contextlib import ExitStack, closing

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from schemathesis.checks import not_a_server_error

from tests.multimodal.samples import recording, tone
from tests.sdk.cores.pooling.checkpoints import pooling, save_model, save_modules
from tests.sdk.server.serving import serving
from tests.tiny import tiny_checkpoint
from treadle import MediaError
from treadle.cores import open_core
from treadle_multimodal.io import download

MODELS = {"audio": "speech", "embeddings": "embedder", "rerank": "scorer", "classify": "scorer"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    def no_download(*_):
        raise MediaError("a made-up URL is never fetched")

    folders = {name: tmp_path_factory.mktemp(name) for name in ("m", "embedder", "scorer")}
    tiny_checkpoint(folders["m"], tokenizer=True, num_hidden_layers=1, hidden_size=32, max_position_embeddings=96)
    save_model(folders["embedder"])
    save_modules(folders["embedder"], pooling(pooling_mode_mean_tokens=True))
    save_model(folders["scorer"], auto="AutoModelForSequenceClassification", num_labels=1)
    with ExitStack() as stack:
        stack.enter_context(pytest.MonkeyPatch.context()).setattr(download, "download", no_download)
        sources = {**folders, "speech": "openai/whisper-tiny"}
        cores = {name: stack.enter_context(closing(open_core(source))) for name, source in sources.items()}
        yield stack.enter_context(serving(cores["m"], cores))


def test_the_page_lists_every_route_and_loads_nothing(server):
    spec, page = server.http.get("/openapi.json").json(), server.http.get("/docs").text
    for path, methods in spec["paths"].items():
        assert f"<code>{path}</code>" in page and all(operation["description"] for operation in methods.values())
    assert "<code>temperature</code>" in page and not re.search(r"<script|<link|<img|src=|url\(|href=\"\w+:", page)


@pytest.mark.parametrize("examples", [3, pytest.param(30, marks=pytest.mark.slow)])
@pytest.mark.parametrize("mode", schemathesis.GenerationMode)
def test_schemathesis_finds_no_server_error(server, mode, examples, caplog):
    """A real model and recording stand in for made-up ones, or every request would stop at the door."""
    silence, statuses = recording(tone(0.1) * 0), set()
    for found in schemathesis.openapi.from_url(f"{server.url}/openapi.json").get_all_operations():
        operation = found.ok()
        if mode.is_negative and not (operation.body or operation.query):
            continue
        model = next((name for word, name in MODELS.items() if word in operation.path), "m")

        @settings(max_examples=examples, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
        @given(case=operation.as_strategy(generation_mode=mode))
        def fuzz(model, case):
            if isinstance(case.body, dict) and isinstance(case.body.get("model", ""), str):
                case.body["model"] = model
                if model == "speech" and mode.is_positive:
                    case.body["file"] = silence
            statuses.add(case.call_and_validate(checks=[not_a_server_error], timeout=60).status_code)

        fuzz(model)
    assert {400, 200 if mode.is_positive else 403} <= statuses
    assert not [record for record in caplog.records if record.levelname == "ERROR"]  # a stream's failure is a 200
