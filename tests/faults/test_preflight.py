"""What cannot load is refused before its weights are downloaded, and what can is not."""

import json
import re
import shutil

import pytest
import torch

from tests.engine.models.test_families import CASES
from tests.engine.quantization.test_published import WIDE, awq, rewrite
from tests.engine.weights.gguf.converting_towers import write as write_fields
from tests.engine.weights.gguf.test_gguf import SIZES, write
from tests.faults.hub import NAME
from tests.tiny import tiny_checkpoint
from treadle import LLM, ModelError
from treadle.cli import main
from treadle.server.registry.catalog import catalog
from treadle.server.settings import ServerSettings
from treadle_engine import EngineOptions
from treadle_engine.downloads import preflight
from treadle_engine.models.model import Model
from treadle_engine.weights import hub as fetching
from treadle_engine.weights.checkpoint import Checkpoint
from treadle_engine.weights.gguf import remote


@pytest.fixture
def publish(empty_hub, tmp_path):
    def publish(**changes):
        tiny_checkpoint(folder := tmp_path / "model", **WIDE)
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | changes))
        empty_hub.publish(folder)
        return (folder / "model.safetensors").stat().st_size

    return publish


@pytest.fixture
def small_headers(monkeypatch):
    monkeypatch.setattr(remote, "HEADER_BYTES", 4096)
    monkeypatch.setattr(remote, "SMALL_BYTES", 0)


def refusal(hub, name=NAME, **options):
    with pytest.raises(ModelError) as caught:
        LLM(name, device="cpu", **options)
    assert not [file for file in hub.sent if file.endswith((".safetensors", ".gguf"))]
    return str(caught.value)


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"model_type": "unheard_of"}, "unheard_of.*families that load"),
        ({"quantization_config": {"quant_method": "aqlm"}}, "aqlm.*quantized from"),
    ],
)
def test_an_unsupported_config(empty_hub, publish, changes, complaint):
    publish(**changes)
    with pytest.raises(ModelError, match=complaint):
        catalog([NAME], {}, ServerSettings(memory_budget=1 << 30))
    assert main(["models", "pull", NAME]) == 2 and re.search(complaint, refusal(empty_hub))


def test_too_little_disk_matters_only_for_what_is_not_here(empty_hub, publish, tmp_path, monkeypatch):
    stored = publish()
    monkeypatch.setattr(fetching, "free_disk", lambda: stored - 1)
    assert re.search("of disk.*HF_HOME", refusal(empty_hub))
    monkeypatch.setattr(fetching, "free_disk", lambda: stored)
    LLM(NAME).close()
    (tmp_path / "model/notes.txt").write_text("a new commit with the same weights")
    empty_hub.publish(tmp_path / "model")
    monkeypatch.setattr(fetching, "free_disk", lambda: 0)
    monkeypatch.setattr(fetching, "RECHECK_SECONDS", 0)
    assert Checkpoint.open(NAME).folder.name == empty_hub.latest


def test_too_little_memory_names_a_quantization_that_is_then_accepted(empty_hub, publish, monkeypatch):
    stored = publish()
    monkeypatch.setattr(preflight, "host_memory", lambda: stored // 50)
    assert "a smaller model" in refusal(empty_hub)
    monkeypatch.setattr(preflight, "host_memory", lambda: stored // 4)
    assert "a smaller model" in refusal(empty_hub)  # at 5 bits a weight int4 would fit well, but this model takes 6
    monkeypatch.setattr(preflight, "host_memory", lambda: stored * 3 // 10)
    assert "quantization='int4'" in refusal(empty_hub)
    LLM(NAME, device="cpu", quantization="int4").close()


def test_a_pull_may_be_for_a_larger_machine(publish, monkeypatch):
    publish()
    monkeypatch.setattr(preflight, "host_memory", lambda: 1)
    assert main(["models", "pull", NAME]) == 0


@pytest.mark.parametrize("case", ["llama", "deepseek_v3", "gpt_oss", "qwen3_5"])
@pytest.mark.parametrize("options", [{}, {"dtype": "bfloat16"}, {"quantization": "int4"}], ids=str)
def test_memory_for_just_the_matrices_is_enough(empty_hub, tmp_path, monkeypatch, case, options):
    tiny_checkpoint(folder := tmp_path / "model", CASES[case][0], **CASES[case][1])
    empty_hub.publish(folder)
    model = Model(Checkpoint.open(folder), EngineOptions(device="cpu", **options))
    monkeypatch.setattr(preflight, "host_memory", lambda: model.weights.stored_bytes)
    assert preflight.open_checked(NAME, {"device": "cpu"} | options).pending_weights()


def test_quantizing_twice_is_refused_unless_the_description_is_stale(empty_hub, publish, tmp_path):
    described = {"quant_method": "awq", "bits": 4, "group_size": 64}
    tiny_checkpoint(folder := tmp_path / "awq", **WIDE | {"vocab_size": 64})
    rewrite(folder, described, awq)
    empty_hub.publish(folder)
    assert "leave quantization unset" in refusal(empty_hub, quantization="int8")
    publish(quantization_config=described)
    LLM(f"{NAME}-2", quantization="int8").close()


@pytest.mark.parametrize("lacking", ["disk", "memory"])
def test_a_gguf_that_is_too_large_names_one_that_fits(empty_hub, ggufs, small_headers, monkeypatch, lacking):
    empty_hub.publish(ggufs)
    room = (ggufs / "tiny-Q4_K_M.gguf").stat().st_size * 7 // 5
    monkeypatch.setattr(*{"disk": (fetching, "free_disk"), "memory": (preflight, "host_memory")}[lacking], lambda: room)
    assert re.search(f"of {lacking}.*use {NAME}:Q4_K_M", refusal(empty_hub, f"{NAME}:Q8_0"))
    LLM(f"{NAME}:Q4_K_M", device="cpu").close()


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"llama.attention.causal": False}, "bidirectional attention"),
        ({"tokenizer.ggml.model": "gpt2", "tokenizer.ggml.pre": "falcon"}, "pre-tokenizer 'falcon'.*safetensors"),
        ({"tokenizer.ggml.model": "rwkv", "tokenizer.ggml.tokens": ["a"]}, "'rwkv' tokenizer"),
    ],
)
def test_what_a_ggufs_fields_rule_out_is_not_downloaded(empty_hub, small_headers, tmp_path, fields, complaint):
    (folder := tmp_path / "model").mkdir()
    write_fields(folder / "tiny-F32.gguf", "llama", fields, {"token_embd.weight": torch.ones(256, 32)})
    empty_hub.publish(folder)
    assert re.search(complaint, refusal(empty_hub))


def test_a_ggufs_header_is_read_before_the_rest(empty_hub, ggufs, small_headers, tmp_path, monkeypatch):
    folder, model = shutil.copytree(ggufs, tmp_path / "copy"), tiny_checkpoint(tmp_path / "source", **SIZES)
    write(folder / "tiny-Q5_K_M.gguf", model, "llama", lambda name: "TQ2_0")
    write(folder / "tiny-Q4_0.gguf", model, "xverse", lambda name: "Q4_0")
    empty_hub.publish(folder)
    assert re.search(f"holds TQ2_0.*use {NAME}:Q4_K_M", refusal(empty_hub, f"{NAME}:Q5_K_M"))
    assert re.search("'xverse' are not supported.*safetensors", refusal(empty_hub, f"{NAME}:Q4_0"))
    assert "leave quantization unset" in refusal(empty_hub, quantization="int8")
    assert "cannot run through transformers" in refusal(empty_hub, fallback=True)
    for length in (10, 60, 500, 1500):  # nothing is concluded from a header that is longer than what was read
        monkeypatch.setattr(remote, "HEADER_BYTES", length)
        remote.check_before_download(NAME, None, ["tiny-Q4_K_M.gguf"], fetching.list_files(NAME, None), None)
