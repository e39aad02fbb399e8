"""Checkpoints and cached packs are outside input: a bad one is a clear error or is rebuilt."""

import json
import shutil
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.tiny import tiny_checkpoint
from treadle_engine.backends.cpu import choose_isa, runnable_isas
from treadle_engine.models.model import Model
from treadle_engine.options import EngineOptions
from treadle_engine.scheduling.plan import Chunk, StepPlan
from treadle_engine.weights import loader
from treadle_engine.weights.checkpoint import Checkpoint
from treadle_types.errors import ModelError


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    return folder, tiny_checkpoint(folder)


@pytest.fixture
def folder(original, tmp_path, monkeypatch):
    monkeypatch.setenv("TREADLE_CACHE", str(tmp_path / "cache"))
    return shutil.copytree(original[0], tmp_path / "model")


def logits(folder, **options):
    model = Model(Checkpoint.open(folder), EngineOptions(**options))
    model.allocate(1)
    model.forward(StepPlan([Chunk([5, 6, 7], 0, [0])]))
    return model.head([2]).clone()


def packs(folder):
    return sorted(file for file in (folder.parent / "cache").glob("packed-*/*/*/*"))


def refusal(folder, **options):
    with pytest.raises(ModelError) as caught:
        logits(folder, **options)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"model_type": "rwkv"}, "'rwkv' is not supported"),
        ({"hidden_size": 128}, "but its config says"),
        ({"hidden_size": "96"}, "hidden_size in config.json"),
        ({"vocab_size": 2**62}, "vocab_size in config.json"),
        ({"num_hidden_layers": 5}, "lacks the weight model.layers.4"),
        ({"num_hidden_layers": 3}, "model.layers.3"),
        ({"num_key_value_heads": 3}, "multiple of num_key_value_heads"),
        ({"hidden_act": "mish"}, "hidden_act"),
        ({"rms_norm_eps": float("nan")}, "rms_norm_eps"),
        ({"rope_parameters": {"rope_type": "su"}}, "'su' is not supported"),
        ({"model_type": "mistral", "layer_types": ["chunked_attention"] * 4}, "chunked_attention"),
        ({"rope_parameters": {"rope_type": "yarn", "rope_theta": 1}}, "rope_theta"),
        ({"rope_parameters": {"rope_type": "linear", "factor": 1e-300}}, "factor"),
        ({"rope_parameters": {"type": "longrope", "short_factor": [0] * 12, "long_factor": [1] * 12}}, "short_factor"),
        ({"partial_rotary_factor": 0.3}, "partial_rotary_factor"),
        ({"quantization_config": {"quant_method": "hqq"}}, "hqq"),
        ({"quantization_config": {"load_in_8bit": True}}, "bitsandbytes with load_in_8bit=True"),
        ({"quantization_config": {"quant_method": "gptq", "bits": 3}}, "bits=3"),
    ],
    ids=str,
)
def test_an_unsupported_or_inconsistent_config_is_refused_by_name(folder, change, complaint):
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    assert complaint in refusal(folder)


@pytest.mark.parametrize("file", ["config.json", "model.safetensors"])
@pytest.mark.parametrize("keep", [None, 0, 5, 0.5])
def test_a_missing_or_truncated_file_is_named(folder, file, keep):
    content = (folder / file).read_bytes()
    (folder / file).unlink()
    if keep is not None:
        (folder / file).write_bytes(content[: keep if isinstance(keep, int) else int(keep * len(content))])
    assert file in refusal(folder)


def test_a_config_saved_on_windows_is_the_same(folder):
    expected, config = logits(folder), folder / "config.json"
    config.write_text(config.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert torch.equal(logits(folder), expected)


def test_shards_load_and_may_not_leave_their_folder(original, tmp_path):
    original[1].save_pretrained(tmp_path, max_shard_size="200KB")
    assert torch.equal(logits(tmp_path), logits(original[0]))
    (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": {"a": "../model.safetensors"}}')
    assert "own folder" in refusal(tmp_path)


def test_files_left_over_from_other_weights_are_passed_by(folder):
    expected, config = logits(folder, quantization="int8"), folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"quantization_config": {"quant_method": "fp8"}}))
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {"a": "model-1-of-2.safetensors"}}')
    (folder / "quantize_config.json").write_text('{"bits": 3}')
    assert torch.equal(logits(folder, quantization="int8"), expected)


@pytest.mark.parametrize(
    "options",
    [
        {"quantization": "int2"},
        {"dtype": "float64"},
        {"kv_dtype": "int4"},
        {"backend": "fast"},
        {"device": "abacus"},
        {"max_context": 513},
    ],
    ids=str,
)
def test_an_option_that_cannot_be_honoured_is_refused_by_name(folder, options):
    assert next(iter(options)) in refusal(folder, **options)


def test_a_big_endian_machine_is_refused(folder, monkeypatch):
    monkeypatch.setattr("treadle_engine.weights.reading.sys", SimpleNamespace(byteorder="big"))
    assert "big-endian" in refusal(folder)


def test_the_instruction_set_can_be_capped(monkeypatch):
    for isa in runnable_isas():
        monkeypatch.setenv("TREADLE_ISA", isa)
        assert choose_isa() == isa
    monkeypatch.delenv("TREADLE_ISA")
    assert choose_isa() == runnable_isas()[-1]
    monkeypatch.setenv("TREADLE_ISA", "mmx")
    with pytest.raises(ModelError, match="TREADLE_ISA"):
        choose_isa()


@pytest.mark.parametrize("quantization", ["int8", "int4"])
def test_a_second_load_quantizes_nothing(folder, monkeypatch, quantization):
    expected = logits(folder, quantization=quantization)
    monkeypatch.delattr(loader, "quantize")
    assert torch.equal(logits(folder, quantization=quantization), expected)


def test_damaged_packs_are_rebuilt(folder):
    expected = logits(folder, quantization="int8")
    before = {file: file.read_bytes() for file in packs(folder)}
    damages = [
        lambda b: b"",
        lambda b: b[:-9],
        lambda b: bytes(len(b)),
        lambda b: b[:99] + bytes([b[99] ^ 1]) + b[100:],
    ]
    for (file, content), damage in zip(before.items(), damages, strict=False):
        file.write_bytes(damage(content))
    assert torch.equal(logits(folder, quantization="int8"), expected)
    assert {file: file.read_bytes() for file in packs(folder)} == before


def test_new_weights_in_the_same_folder_replace_the_old_packs(folder):
    old, count = logits(folder, quantization="int8"), len(packs(folder))
    weights = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    weights["lm_head.weight"] *= -1
    save_file(weights, folder / "model.safetensors")
    assert torch.allclose(logits(folder, quantization="int8"), -old, atol=1e-5)
    assert len(packs(folder)) == count


def test_a_cache_that_cannot_be_written_only_gives_a_notice(folder, monkeypatch, caplog):
    expected = logits(folder, quantization="int8")
    monkeypatch.setenv("TREADLE_CACHE", str(folder / "config.json"))
    assert torch.equal(logits(folder, quantization="int8"), expected)
    assert caplog.text.count("not being cached") == 1


def test_weights_that_are_not_numbers_are_not_rounded_into_numbers(folder):
    weights = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    weights["model.layers.1.mlp.down_proj.weight"][3, 4] = torch.nan
    save_file(weights, folder / "model.safetensors")
    assert "model.layers.1.mlp.down_proj" in refusal(folder, quantization="int8")
