"""A GGUF model by the name of its repository or folder, with or without a tag."""

import shutil

import pytest
import torch
from huggingface_hub import constants

from tests.engine.weights.test_loading import logits
from tests.faults.hub import NAME
from treadle import LLM, ModelError
from treadle.server.registry.catalog import catalog
from treadle.server.settings import ServerSettings
from treadle_engine import local_model_hashes
from treadle_engine.weights import hub as fetching
from treadle_engine.weights.checkpoint import Checkpoint
from treadle_engine.weights.gguf.names import choose, models_among

PARTS = [f"Q8_0/tiny-Q8_0-0000{part}-of-00003.gguf" for part in (1, 2, 3)]


@pytest.fixture
def hub(empty_hub, ggufs):
    empty_hub.publish(ggufs)
    return empty_hub


@pytest.mark.parametrize(
    ("files", "tag", "expected"),
    [
        ("a.Q2_K a.Q4_0 a.Q4_K_M a.Q8_0 a.f16", None, "a.Q4_K_M"),
        ("a-fp16 a-q4_0 a-q8_0 mmproj-a-Q4_K_M", None, "a-q8_0"),
        ("a-IQ2_XS a-Q4_0_4_8 a-BF16", None, "a-BF16"),
        ("a-Q2_K a-Q3_K_M a-BF16", None, "a-BF16"),
        ("a-Q2_K a-UD-Q3_K_XL", None, "a-UD-Q3_K_XL"),
        ("Phi-q4 Phi-fp16", None, "Phi-q4"),
        ("model model.mmproj-Q8_0 model.imatrix", None, "model"),
        ("a-F16 a-BF16 mmproj-F16", "f16", "a-F16"),
        ("a-fp16 a-q4_k_m", "F16", "a-fp16"),
        ("a-Q6_K_L a-Q6_K", "Q6_K", "a-Q6_K"),
        ("a-UD-Q4_K_XL a-Q4_K_M", "Q4_K_XL", "a-UD-Q4_K_XL"),
        ("a-UD-Q4_K_M a-Q4_K_M", "UD-Q4_K_M", "a-UD-Q4_K_M"),
        ("a-Q4_0 b-Q4_0", "b-Q4_0.gguf", "b-Q4_0"),
        ("a-q8_0-00002-of-00002 a-q8_0-00001-of-00002 a-q8_0", None, "a-q8_0"),
        ("Q5_K_M/a-00002-of-00002 Q5_K_M/a-00001-of-00002", "Q5_K_M", "Q5_K_M/a-00001-of-00002"),
    ],
)
def test_the_choice_among_names(files, tag, expected):
    assert choose(models_among(f"{file}.gguf" for file in files.split()), tag, NAME).file == f"{expected}.gguf"


@pytest.mark.parametrize(("files", "complaint"), [("a-Q4_0 b-Q4_0", "a-Q4_0.gguf, b-Q4_0.gguf"), ("a-TQ1_0", "TQ1_0")])
def test_no_default_is_guessed(files, complaint):
    with pytest.raises(ModelError, match=complaint):
        choose(models_among(f"{file}.gguf" for file in files.split()), None, NAME)


def test_a_repositorys_name_downloads_one_file_and_asks_once(hub, ggufs):
    with LLM(NAME) as llm, LLM(ggufs / "tiny-Q4_K_M.gguf") as local:
        replies = [one.generate([5, 6, 7], max_tokens=4, temperature=0).token_ids for one in (llm, local)]
    assert replies[0] == replies[1] and hub.sent == ["tiny-Q4_K_M.gguf"]
    hub.asked.clear()
    assert catalog([NAME], {}, ServerSettings())[NAME].kind == "chat" and not hub.asked


@pytest.mark.parametrize("suffix", [":q8_0", f"/{PARTS[0]}", f"/{PARTS[1]}"])
def test_parts_give_what_the_whole_file_does(hub, ggufs, suffix):
    expected = logits(ggufs.parent / "whole.gguf")
    assert torch.equal(logits(NAME + suffix), expected) and hub.sent == PARTS
    assert torch.equal(logits(f"{ggufs}{suffix}"), expected)


def test_an_unknown_tag_lists_the_choices(hub, ggufs):
    for name in (NAME, ggufs):
        with pytest.raises(ModelError, match=r"no 'Q9'; it has Q4_K_M, Q8_0, IQ1_S \(not supported\)$"):
            LLM(f"{name}:Q9")
    assert not hub.sent


@pytest.mark.parametrize("outage", ["offline", "failing"])
@pytest.mark.parametrize("copied", [False, True])
def test_what_is_cached_loads_without_the_hub(hub, tmp_path, monkeypatch, outage, copied):
    files = {name: Checkpoint.open(name).gguf for name in (NAME, f"{NAME}:Q8_0", f"{NAME}/{PARTS[0]}")}
    if copied:  # as on a machine that was given only the hub's cache
        shutil.rmtree(tmp_path / "ours")
    hub.refusal = 500, {}
    monkeypatch.setattr(fetching, "RECHECK_SECONDS", 0)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", outage == "offline")
    hub.asked.clear()
    assert {name: Checkpoint.open(name).gguf for name in files} == files
    assert len(hub.asked) == len(files) * (outage == "failing")  # the client's retries would take half a minute
    with pytest.raises(ModelError, match=NAME):
        Checkpoint.open(f"{NAME}:IQ1_S")


def test_a_newer_revision_takes_over_only_once_it_is_whole(hub, ggufs, tmp_path, monkeypatch):
    old = Checkpoint.open(NAME).gguf
    (newer := tmp_path / "newer").mkdir()
    shutil.copy(ggufs.parent / "whole.gguf", newer / "tiny-Q4_K_M.gguf")
    hub.publish(newer)
    monkeypatch.setattr(fetching, "RECHECK_SECONDS", 0)
    hub.broken = {"tiny-Q4_K_M.gguf"}
    assert Checkpoint.open(NAME).gguf == old
    hub.broken = set()
    assert Checkpoint.open(NAME).gguf.parent.name == hub.latest


def test_safetensors_beside_gguf_files_are_used_unless_a_tag_is_given(hub, ggufs, tmp_path):
    shutil.copytree(ggufs.parent / "source", both := shutil.copytree(ggufs, tmp_path / "both"), dirs_exist_ok=True)
    hub.publish(both)
    for name in (NAME, both):
        assert Checkpoint.open(f"{name}:Q4_K_M").gguf and not Checkpoint.open(name).gguf


def test_a_folder_is_chosen_from_only_if_it_holds_one_model(hub, ggufs, tmp_path):
    assert Checkpoint.open(ggufs).gguf == ggufs / "tiny-Q4_K_M.gguf"
    (shutil.copytree(ggufs, folder := tmp_path / "mixed") / "other-Q5_0.gguf").touch()
    with pytest.raises(ModelError, match=r"several models.*Q5_0"):
        Checkpoint.open(folder)


def test_a_part_that_is_missing_renamed_or_cut_short_is_named(hub, ggufs, tmp_path):
    folder = shutil.copytree(ggufs, tmp_path / "copy")
    with pytest.raises(ModelError, match="part 1 of 3, and its name says otherwise"):
        Checkpoint.open(shutil.copy(folder / PARTS[0], tmp_path / "renamed.gguf"))
    (folder / PARTS[2]).write_bytes((folder / PARTS[2]).read_bytes()[:-1000])
    with pytest.raises(ModelError, match=r"00003-of-00003\.gguf is damaged"):
        Checkpoint.open(folder / PARTS[0])
    (folder / PARTS[1]).unlink()
    hub.publish(folder)
    for name in (folder, NAME):
        with pytest.raises(ModelError, match=r"lacks .*00002-of-00003"):
            Checkpoint.open(f"{name}:Q8_0")
    assert not hub.sent


def test_a_change_to_any_part_of_a_local_model_is_noticed(ggufs, tmp_path):
    folder = shutil.copytree(ggufs, tmp_path / "copy")
    before = local_model_hashes(folder.as_posix()), local_model_hashes(f"{folder}:Q8_0")
    (folder / PARTS[2]).write_text("other weights")
    assert local_model_hashes(folder.as_posix()) == before[0] and local_model_hashes(f"{folder}:Q8_0") != before[1]
