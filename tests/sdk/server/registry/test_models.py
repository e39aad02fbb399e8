"""Loading on demand, and unloading under a memory budget."""

import asyncio
import threading
from dataclasses import replace

import pytest

from tests.sdk.server.serving import PATIENCE, serving
from tests.tiny import tiny_checkpoint
from treadle import LLM, ModelError
from treadle.server.http.errors import HttpError
from treadle.server.registry import models as module
from treadle.server.registry.catalog import ModelListing, catalog
from treadle.server.registry.models import ModelRegistry
from treadle.server.settings import ServerSettings
from treadle.testing import Scripted
from treadle_types.errors import OverloadedError


class Shelf:
    """Models of ten bytes each, and the record of what was loaded."""

    def __init__(self, budget, names="abc", **settings):
        self.loaded, self.loads, self.most, self.gate, self.broken = {}, [], 0, threading.Event(), False
        self.gate.set()
        listings = {name: ModelListing("chat", lambda name=name: self.load(name), 10) for name in names}
        self.models = ModelRegistry(listings, ServerSettings(memory_budget=budget, **settings))

    def load(self, name):
        assert self.gate.wait(PATIENCE)
        if self.broken:
            raise ModelError("damaged")
        core = self.loaded[name] = Scripted([])
        core.close, core.memory_bytes = lambda: self.loaded.pop(name), 10
        self.loads.append(name)
        self.most = max(self.most, len(self.loaded))
        return core

    async def use(self, name, until=None):
        async with self.models.use(name) as core:
            await (until.wait() if until else asyncio.sleep(0))
            assert self.loaded[name] is core.local


def run(test):
    asyncio.run(asyncio.wait_for(test(), PATIENCE))


def test_what_fits_is_loaded_first_and_the_least_recently_used_gives_way():
    async def test():
        shelf = Shelf(25)
        shelf.models.preload()
        for name in "acab":
            await shelf.use(name)
        assert (shelf.loads, set(shelf.loaded), shelf.most) == (list("abcb"), set("ab"), 2)

    run(test)


def test_a_busy_model_finishes_its_work_but_cannot_starve_another():
    async def test():
        shelf, done = Shelf(10), asyncio.Event()
        shelf.models.preload()
        users = [asyncio.create_task(shelf.use("a", done)), asyncio.create_task(shelf.use("b"))]
        await asyncio.sleep(0.02)
        users.append(asyncio.create_task(shelf.use("a")))
        await asyncio.sleep(0.02)
        assert shelf.loads == ["a"] and not any(user.done() for user in users)
        done.set()
        await asyncio.gather(*users)
        assert (shelf.loads, shelf.most) == (list("aba"), 1)

    run(test)


def test_a_crowd_is_served_with_one_load_of_each():
    async def test():
        shelf = Shelf(10)
        await asyncio.gather(*(shelf.use(name) for name in "abc" * 20))
        assert (shelf.loads, shelf.most) == (list("abc"), 1)

    run(test)


def test_a_cache_that_grows_displaces_an_idle_model():
    async def test():
        shelf = Shelf(25)
        shelf.models.preload()
        async with shelf.models.use("b") as core:
            core.local.memory_bytes = 20
        while "a" in shelf.loaded:
            await asyncio.sleep(0.005)
        assert set(shelf.loaded) == {"b"}

    run(test)


def test_waiting_is_bounded_and_one_who_leaves_does_not_stop_the_load(monkeypatch):
    async def test():
        shelf = Shelf(10, max_waiting=1)
        shelf.gate.clear()
        leaves, stays = asyncio.create_task(shelf.use("a")), asyncio.create_task(shelf.use("a"))
        await asyncio.sleep(0.01)
        with pytest.raises(OverloadedError, match="max_waiting"):
            await shelf.use("a")
        leaves.cancel()
        shelf.gate.set()
        await stays
        monkeypatch.setattr(module, "EVICTION_WAIT_SECONDS", 0.01)
        async with shelf.models.use("a"):
            with pytest.raises(OverloadedError, match="no room"):
                await shelf.use("b")
            await shelf.use("a")

    run(test)


def test_a_failed_load_is_tried_again():
    async def test():
        shelf = Shelf(None)
        shelf.broken = True
        with pytest.raises(HttpError, match="damaged"):
            await shelf.use("a")
        shelf.broken = False
        await shelf.use("a")

    run(test)


def test_a_request_finds_a_model_of_its_kind():
    speech = Scripted([])
    speech.info = replace(speech.info, kind="speech")
    with serving(["ok"], {"ears": speech}) as server:
        assert server.post(model=None).json()["model"] == "m"
        assert "speech model" in server.post(model="ears").json()["error"]["message"]
        assert "has none" in server.http.post("/v1/embeddings", json={"input": "a"}).text
        assert [(card.id, card.kind) for card in server.client.models.list()] == [("m", "chat"), ("ears", "speech")]


def test_real_models_take_turns(tmp_path):
    names = [str(tmp_path / name) for name in "ab"]
    for layers, name in enumerate(names, 1):
        tiny_checkpoint(name, num_hidden_layers=layers, vocab_size=8000)
    with pytest.raises(ModelError, match="--memory-budget"):
        catalog(names, {}, ServerSettings(memory_budget=1 << 20))
    budget = 9 << 20
    with serving([], catalog(names, {}, ServerSettings(memory_budget=budget)), memory_budget=budget) as server:
        answers = []
        for name in names * 2:
            with LLM(name, base_url=server.url) as llm:
                answers.append(llm.generate([3, 4], max_tokens=4, temperature=0, ignore_eos=True).token_ids)
            assert 0 < server.metric("model_memory_bytes") <= budget
        assert answers[:2] == answers[2:] and answers[0] != answers[1]
        assert server.metric("model_loads_total") == 4
