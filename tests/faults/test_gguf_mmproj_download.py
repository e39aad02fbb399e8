"""A repository's mmproj file comes with its model, unless it could not be used."""

import pytest
from huggingface_hub import constants

from tests.engine.weights.gguf.converting_towers import write
from tests.engine.weights.gguf.test_gguf_mmproj import converted
from tests.faults.hub import NAME
from treadle_engine.weights.checkpoint import Checkpoint


@pytest.mark.parametrize("projector", ["idefics3", "internvl"])
def test_one_usable_mmproj_is_downloaded(projector, empty_hub, tmp_path, tmp_path_factory, monkeypatch, caplog):
    *_, decoder, (fields, tensors) = converted("idefics3", tmp_path_factory.getbasetemp())
    (folder := tmp_path / "repository").joinpath("F32").mkdir(parents=True)
    write(folder / "F32/seeing-F32.gguf", *decoder)
    for tag in ("F16", "F32"):
        write(folder / f"mmproj-{tag}.gguf", "clip", fields | {"clip.projector_type": projector}, tensors, tag)
    empty_hub.publish(folder)
    is_usable = projector == "idefics3"
    assert (Checkpoint.open(NAME).config["model_type"] == "idefics3") == is_usable
    assert empty_hub.sent == ["F32/seeing-F32.gguf", *["mmproj-F16.gguf"] * is_usable]
    assert ("its projector 'internvl' is not supported" in caplog.text) != is_usable
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert len(Checkpoint.open(NAME).weight_files()) == 1 + is_usable
