"""The SDK's own tests, run again with each scripted model behind a server."""

import inspect
import itertools

import pytest

from tests.sdk import test_chat
from tests.sdk.agent import test_agent
from tests.sdk.bulk import test_map
from tests.sdk.server.serving import serving
from treadle import session
from treadle.cores import open_core
from treadle.server.registry.metrics import ModelMetrics
from treadle.server.registry.served_model import served_model
from treadle.testing import Scripted

# These look at objects that do not cross a connection: a script's own exception, a media source, a `Held` job,
# an adapter's folder.
IN_PROCESS_ONLY = {
    "test_a_bad_item_fails_alone",
    "test_an_adapter_that_was_saved_again_is_not_answered_from_the_checkpoint",
    "test_scripted_errors_are_raised_and_a_spent_script_says_so",
    "test_messages_are_json_data_and_carry_their_media",
}

for module in (test_chat, test_agent, test_map):
    for name, test in vars(module).items():
        if name.startswith("test_") and name not in IN_PROCESS_ONLY and "Held" not in inspect.getsource(test):
            globals()[name] = test
del test

names = map(str, itertools.count())


@pytest.fixture(scope="module")
def server():
    with serving([]) as served:
        yield served


@pytest.fixture(autouse=True)
def behind_a_server(server, monkeypatch):
    models, opened = server.server.service.models, []

    def open_remotely(model, **options):
        if not isinstance(model, Scripted):
            return open_core(model, **options)
        name = next(names)
        models.entries[name] = served_model(name, model)
        opened.append(open_core(name, base_url=server.url, **options))
        return opened[-1]

    monkeypatch.setattr("treadle.cores.remote.core.CONNECTIONS", 1)  # a script answers in order of arrival
    monkeypatch.setattr(session, "open_core", open_remotely)
    monkeypatch.setattr(models.metrics, "of", lambda name: ModelMetrics(models.metrics, "m"))
    yield
    for core in opened:
        core.close()
