import itertools
import json

import pytest

from tests.engine.generation.speculation.eagle_heads import Head
from tests.engine.models.test_families import CASES
from tests.engine.weights.gguf.converting import converted, write
from tests.tiny import tiny_checkpoint
from treadle.cli import main
from treadle.cli.commands import bench
from treadle_engine import op_times, speed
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
    monkeypatch.setattr(bench, "measure_limits", lambda counts: HardwareLimits(read=1e9, multiply=2e9))
    assert main(["bench", "-m", name, "--json"]) == 0
    layers = sum(weight.numel() for weight in model.model.layers.parameters() if weight.ndim == 2)
    everything = layers + model.lm_head.weight.numel()
    expected = {"decode": 10 * 4 * everything / 1e9, "prefill": 100 * layers / 1e9, "batch": 50 * everything / 1e9}
    assert json.loads(capsys.readouterr().out)["share_of_limit"] == pytest.approx(expected, rel=0.1)


def test_the_limit_of_mixed_formats_is_that_of_their_total_time(monkeypatch):
    monkeypatch.setattr(speed, "measure_read_limit", lambda: 1e9)
    monkeypatch.setattr(speed, "measure_multiply_limit", {"int8": 6e9, "float32": 1e9}.get)
    assert speed.measure_limits({"int8": 300, "float32": 50}).multiply == pytest.approx(3.5e9)


@pytest.mark.parametrize("mode", [[], ["--layers"]], ids=str)
@pytest.mark.parametrize(("weights", "number"), [("int4", "fine"), ("fp8", "bfloat16"), ("Q5_0", "fine")])
def test_codes_get_the_limit_of_the_number_that_is_multiplied(tmp_path, monkeypatch, mode, weights, number):
    tiny_checkpoint(tmp_path)
    model = [str(tmp_path), "--quantization", weights]
    if weights == "Q5_0":
        model = [str(write(tmp_path / "model.gguf", "llama", *converted(tmp_path, "llama"), kind=weights))]
    measured, measure = set(), speed.measure_multiply_limit
    for module in (speed, op_times):
        monkeypatch.setattr(module, "measure_read_limit", lambda: 1e9)
        monkeypatch.setattr(module, "measure_multiply_limit", lambda one: measured.add(one) or measure(one))
    assert main(["bench", "-m", *model, "--dtype", "float16", "--max-context", "16", *mode]) == 0
    assert number in measured


@pytest.fixture
def fixed_clock(monkeypatch):
    """Each op takes a millisecond, on a machine that reads a gigabyte and does two billion operations in a second."""
    monkeypatch.setattr(op_times, "perf_counter", itertools.count(0, 0.001).__next__)
    monkeypatch.setattr(op_times, "measure_read_limit", lambda: 1e9)
    monkeypatch.setattr(op_times, "measure_multiply_limit", lambda number: 2e9)


def test_layers_gives_each_kind_of_op_and_each_layer_its_share_of_the_limit(folder, capsys, fixed_clock):
    assert main(["bench", "-m", folder[0], "--layers", "--json", "--max-context", "33"]) == 0
    report = json.loads(capsys.readouterr().out)
    prefill, decode = report["prefill"], report["decode"]
    assert list(prefill["layers"]) == ["inputs", "0", "1", "2", "3", "head"]
    for step, part in itertools.product((prefill, decode), ("ops", "layers")):
        assert sum(total["seconds"] for total in step[part].values()) == pytest.approx(step["seconds"])
    up = "linear 128 to 512"
    assert prefill["ops"][up] == pytest.approx({"seconds": 0.004, "share_of_limit": 32 * 128 * 512 / 1e6})
    assert decode["ops"][up] == pytest.approx({"seconds": 0.004, "share_of_limit": 4 * 128 * 512 / 1e6})
    assert prefill["ops"]["attention"]["share_of_limit"] == pytest.approx(2 * 128 * sum(range(33)) / 1e6)
    assert decode["ops"]["attention"]["share_of_limit"] == pytest.approx(48 * 2 * 64 * 4 / 1e6)
    assert prefill["ops"]["norm"]["share_of_limit"] is None


@pytest.mark.parametrize(
    ("case", "op"), [("deepseek_v3", "latent_attention"), ("granite4", "moe"), ("gemma4-small", "blend")]
)
def test_layers_prints_a_table_for_every_kind_of_layer(tmp_path, capsys, fixed_clock, case, op):
    tiny_checkpoint(tmp_path, CASES[case][0], **CASES[case][1])
    assert main(["bench", "-m", str(tmp_path), "--layers", "--quantization", "int8", "--max-context", "33"]) == 0
    rows = {line[:26].strip(): line[26:].split() for line in capsys.readouterr().out.splitlines()[1:]}
    assert len(rows[op]) == len(rows["3"]) == 6
    assert rows["whole step"][1::3] == ["100.0%", "100.0%"]


def test_layers_refuses_another_backend(folder, capsys):
    assert main(["bench", "-m", folder[0], "--layers", "--backend", "reference"]) != 0
    assert "on the native backend" in capsys.readouterr().err


def test_layers_refuses_an_eagle_head_by_name(tmp_path, capsys):
    Head(tmp_path, "authors", tiny_checkpoint(tmp_path / "model"))
    assert main(["bench", "-m", str(tmp_path / "model"), "--layers", "--draft-model", str(tmp_path)]) != 0
    assert "EAGLE head; leave draft" in capsys.readouterr().err
