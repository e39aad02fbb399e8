"""Media rows in the prompt, with a stand-in encoder that passes its input through."""

import threading
import time
from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.engine.driving import Call, ask, assert_idle, load, random_prompt, together
from tests.tiny import SIZES, tiny_checkpoint
from treadle_engine.request import MediaInput
from treadle_types.errors import MediaError, RequestError, ServerError

ROWS = 10
ITEM_BYTES = ROWS * SIZES["hidden_size"] * 4


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    return folder, tiny_checkpoint(folder)


@pytest.fixture
def engine(tiny, monkeypatch):
    from treadle_engine.models import model

    class Seeing(model.Model):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.has_encoder, self.slices = True, 0

        def encode(self, tensors):
            while "until" in tensors and not tensors["until"].is_set():
                self.slices += 1
                yield time.sleep(0.001)
            return torch.from_numpy(tensors["rows"])

    monkeypatch.setattr(model, "Model", Seeing)
    with load(tiny[0], step_tokens=12, encoder_cache_size=2 * ITEM_BYTES) as engine:
        yield engine


def item(number, start, with_tensors=True):
    rows = np.random.default_rng(number).normal(0, 0.1, (ROWS, SIZES["hidden_size"])).astype(np.float32)
    return MediaInput(str(number), range(start, start + 2 * ROWS, 2), {"rows": rows} if with_tensors else None)


def test_rows_replace_their_positions_across_chunks_and_cached_prefixes(tiny, engine):
    prompt = random_prompt(0, 60)
    for media, cached in ([item(1, 3), item(2, 30)], 0), ([item(1, 3), item(3, 30)], 30):
        with together():
            Call(engine, random_prompt(1, 5))
            call = Call(engine, prompt, media=media, logprobs=0, max_tokens=1)
        with torch.no_grad():
            inputs = tiny[1].get_input_embeddings()(torch.tensor([prompt]))
            for each in media:
                inputs[0, list(each.positions)] = torch.from_numpy(each.tensors["rows"])
            expected = tiny[1](inputs_embeds=inputs).logits[0, -1].log_softmax(-1)
        (entry,) = call.wait().logprobs
        assert entry.logprob == pytest.approx(expected[entry.token_id].item(), abs=0.01)
        assert call.wait().last.cached_tokens == cached
    assert engine.stats.encoded_items == 3


def test_repeated_items_stay_right_through_chunks_and_preemption(tiny, engine):
    with load(tiny[0], step_tokens=7, kv_cache_size=9 * engine.model.page_bytes, encoder_cache_size=0) as own:
        prompts = [random_prompt(seed, 64) for seed in range(3)]
        media = [item(1, 1), item(2, 22), item(1, 45)]  # the last ends on the prompt's last token
        with together():
            calls = [Call(own, prompt, media=media, logprobs=0, max_tokens=40, ignore_eos=True) for prompt in prompts]
        for prompt, answer in zip(prompts, [call.wait() for call in calls], strict=True):
            with torch.no_grad():
                inputs = tiny[1].get_input_embeddings()(torch.tensor([prompt + answer.token_ids[:-1]]))
                for each in media:
                    inputs[0, list(each.positions)] = torch.from_numpy(each.tensors["rows"])
                expected = tiny[1](inputs_embeds=inputs).logits[0, 63:].log_softmax(-1)[range(40), answer.token_ids]
            assert [entry.logprob for entry in answer.logprobs] == pytest.approx(expected.tolist(), abs=0.01)
        assert own.stats.preemptions
        assert (own.stats.encoded_items, own.stats.encoder_cache_bytes) == (2, 0)


def test_an_item_is_encoded_once_wherever_it_sits(engine):
    assert engine.pin("1") is None
    with together():
        first = Call(engine, random_prompt(0, 40), media=[item(1, 0)])
        on_its_way = engine.pin("1")
        first.handle.cancel()
        calls = [Call(engine, random_prompt(at, 40), media=[item(1, at, with_tensors=at == 5)]) for at in (4, 5, 6)]
        on_its_way.release()
    assert all(call.wait().last.error is None for call in calls)
    assert engine.stats.encoded_items == 1


def test_the_budget_evicts_the_least_recent_but_never_a_pinned_item(engine):
    ask(engine, random_prompt(0, 30), media=[item(0, 1)])
    pin = engine.pin("0")
    for number in (1, 2, 3):
        ask(engine, random_prompt(number, 30), media=[item(number, 1)])
    assert [engine.pin(key) for key in "12"] == [None, None]
    ask(engine, random_prompt(9, 30), media=[item(0, 2, with_tensors=False)])
    pin.release()
    pin.release()
    assert (engine.stats.encoded_items, engine.stats.encoder_cache_bytes) == (4, 2 * ITEM_BYTES)
    with pytest.raises(RequestError, match="not pinned"):
        ask(engine, random_prompt(9, 30), media=[item(1, 2, with_tensors=False)])


def test_an_item_in_the_prefix_cache_is_not_encoded_again(engine):
    for number in (1, 2, 3, 1):
        ask(engine, random_prompt(number, 30), media=[item(number, 1)])
    assert engine.stats.encoded_items == 3
    assert engine.pin("1") is None


def test_a_bad_item_fails_alone(engine):
    expected = ask(engine, random_prompt(2, 30), media=[item(2, 0)], cache_scope="alone").token_ids
    with together():
        bad = Call(engine, random_prompt(1, 30), media=[MediaInput("1", [0, 1], item(1, 0).tensors)])
        good = Call(engine, random_prompt(2, 30), media=[item(2, 0)])
    assert isinstance(bad.wait().last.error, MediaError)
    assert good.wait().token_ids == expected
    assert_idle(engine)


def test_a_text_model_refuses_media(tiny):
    with load(tiny[0]) as engine, pytest.raises(MediaError, match="only text"):
        ask(engine, random_prompt(0, 30), media=[item(1, 0)])


def slow_item(number, start):
    """An item whose encoding goes on until the event is set."""
    until, given = threading.Event(), item(number, start)
    return replace(given, tensors={**given.tensors, "until": until}), until


def test_streams_go_on_while_an_item_is_encoded(engine):
    slow, until = slow_item(1, 20)
    seeing = Call(engine, random_prompt(0, 50), media=[slow])
    assert len(ask(engine, [*random_prompt(0, 20), 5], max_tokens=60, ignore_eos=True).token_ids) == 60
    assert engine.model.slices and not seeing.started.is_set()
    until.set()
    assert seeing.wait().last.error is None


def test_cancelling_stops_an_encoding(engine):
    abandoned = Call(engine, random_prompt(0, 50), media=[slow_item(1, 20)[0]])
    behind = Call(engine, random_prompt(1, 50), media=[item(2, 20)])
    ask(engine, random_prompt(2, 5))
    abandoned.handle.cancel()
    assert behind.wait().last.error is None
    assert engine.stats.encoded_items == 1
    assert_idle(engine)


def test_a_tower_that_fails_fails_only_those_who_need_the_item(engine):
    with together():
        bad = [Call(engine, random_prompt(seed, 30), media=[MediaInput("1", [3], {})]) for seed in (0, 1)]
        good = Call(engine, random_prompt(2, 30), media=[item(2, 0)])
    assert all(isinstance(call.wait().last.error, ServerError) for call in bad)
    assert good.wait().last.error is None


def test_ready_rows_need_no_encoding_and_are_checked(engine):
    prompt, given = random_prompt(0, 30), item(1, 2)
    rows = given.tensors["rows"]
    ready = ask(engine, prompt, media=[MediaInput("own", given.positions, embedding=rows)], logprobs=0)
    assert engine.stats.encoded_items == 0
    assert ready.logprobs == ask(engine, prompt, media=[given], logprobs=0).logprobs
    for bad, complaint in ((rows[:, 1:], "shape"), (rows[1:], "shape"), (rows * np.inf, "finite")):
        with pytest.raises(MediaError, match=complaint):
            ask(engine, prompt, media=[MediaInput("bad", given.positions, embedding=bad)])


def test_prompt_embeddings_stand_for_tokens_and_share_their_common_start(tiny):
    prompt = random_prompt(0, 40)
    rows = tiny[1].get_input_embeddings().weight.detach().numpy()
    with load(tiny[0], step_tokens=12) as engine:
        for ids, cached in ((prompt, 0), (prompt[:25] + random_prompt(1, 9), 25)):
            answer = ask(engine, [0] * len(ids), prompt_embeddings=rows[ids])
            assert (answer.token_ids, answer.last.cached_tokens) == (ask(engine, ids).token_ids, cached)
        with pytest.raises(RequestError, match=r"shape \(40, 96\)"):
            ask(engine, [0] * 40, prompt_embeddings=rows[prompt][:, 1:])
