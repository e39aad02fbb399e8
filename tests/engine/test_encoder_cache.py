"""Media rows in the prompt, with a stand-in encoder that passes its input through."""

import numpy as np
import pytest
import torch

from tests.engine.driving import Call, ask, assert_idle, load, random_prompt, together
from tests.tiny import SIZES, tiny_checkpoint
from treadle_engine import engine as engine_module
from treadle_engine.request import MediaInput
from treadle_types.errors import MediaError, RequestError

ROWS = 10
ITEM_BYTES = ROWS * SIZES["hidden_size"] * 4


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    return folder, tiny_checkpoint(folder)


@pytest.fixture
def engine(tiny, monkeypatch):
    limits = engine_module.Limits
    monkeypatch.setattr(engine_module, "Limits", lambda **given: limits(**given | {"has_encoder": True}))
    with load(tiny[0], step_tokens=12, encoder_cache_size=2 * ITEM_BYTES) as engine:
        monkeypatch.setattr(engine.model, "encode", lambda tensors: torch.from_numpy(tensors["rows"]))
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


def test_repeated_items_stay_right_through_chunks_and_preemption(tiny, engine, monkeypatch):
    with load(tiny[0], step_tokens=7, kv_cache_size=9 * engine.model.page_bytes, encoder_cache_size=0) as own:
        monkeypatch.setattr(own.model, "encode", engine.model.encode)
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
