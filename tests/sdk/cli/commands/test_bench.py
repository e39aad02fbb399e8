import json

import pytest

from tests.tiny import tiny_checkpoint
from treadle.cli import main
from treadle.cli.commands import bench
from treadle_engine.speed import HardwareLimits, Speeds


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    model = tiny_checkpoint(
        folder, tokenizer=True, hidden_size=128, intermediate_size=256
    )  # sizes that need no padding
    return str(folder), model


def test_it_measures_a_model(folder, capsys):
    assert main(["bench", "-m", folder[0], "--quantization", "int8", "--max-context", "16"]) == 0
    title, *rows = capsys.readouterr().out.splitlines()
    assert title.endswith("int8, native backend")
    assert len(rows) == 3 and all("tokens/s" in row and "% of" in row for row in rows)


def test_shares_follow_from_the_models_size(folder, capsys, monkeypatch):
    name, model = folder
    monkeypatch.setattr(bench, "measure_speeds", lambda engine: Speeds(decode=10, prefill=100, batch=50))
    monkeypatch.setattr(bench, "measure_limits", lambda number: HardwareLimits(read=1e9, multiply=2e9))
    assert main(["bench", "-m", name, "--json"]) == 0
    layers = sum(weight.numel() for weight in model.model.layers.parameters() if weight.ndim == 2)
    everything = layers + model.lm_head.weight.numel()
    expected = {"decode": 10 * 4 * everything / 1e9, "prefill": 100 * layers / 1e9, "batch": 50 * everything / 1e9}
    assert json.loads(capsys.readouterr().out)["share_of_limit"] == pytest.approx(expected, rel=0.1)
