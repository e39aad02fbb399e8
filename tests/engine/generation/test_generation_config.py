"""What a checkpoint's generation config rules out is never written."""

import json

import pytest

from tests.engine.driving import ask, load
from tests.tiny import tiny_checkpoint
from treadle_types.errors import ModelError

PROMPT = [5, 6, 7]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("configured")
    return folder, tiny_checkpoint(folder, num_hidden_layers=1)


def written(folder, config, **options):
    (folder / "generation_config.json").write_text(json.dumps(config))
    with load(folder, **options) as engine:
        return ask(engine, PROMPT, max_tokens=8).token_ids


@pytest.mark.parametrize("fallback", [False, True])
@pytest.mark.parametrize("name", ["suppress_tokens", "begin_suppress_tokens", "bad_words_ids"])
def test_tokens_are_ruled_out_as_transformers_does_it(model, name, fallback):
    import torch

    folder, module = model
    usual = written(folder, {})
    config = {name: [usual[1:3], [9999]] if name == "bad_words_ids" else [*usual[:3], 9999]}
    known = {name: config[name][:-1]}
    expected = module.generate(torch.tensor([PROMPT]), max_new_tokens=8, do_sample=False, **known)[0, 3:].tolist()
    assert written(folder, config, fallback=fallback) == expected != usual


def test_a_malformed_list_is_refused_by_name(model):
    with pytest.raises(ModelError, match="suppress_tokens"):
        written(model[0], {"suppress_tokens": ["a"]})


def test_a_setting_that_is_not_applied_is_named(model, caplog):
    written(model[0], {"no_repeat_ngram_size": 3, "num_beams": 1, "typical_p": 0.5})
    assert "no_repeat_ngram_size" in caplog.text and "num_beams" not in caplog.text and "typical_p" not in caplog.text


def test_a_sampling_option_in_the_models_config_is_named(tmp_path, caplog):
    tiny_checkpoint(tmp_path)
    (tmp_path / "generation_config.json").unlink()
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"typical_p": 0.5}))
    with load(tmp_path):
        assert "typical_p" in caplog.text
