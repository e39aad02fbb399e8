"""A checkpoint's own draft head, stored as its publishers store it, against transformers' layer for one."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.engine.models.test_families import CASES, TOKENS, load
from tests.tiny import randomize_vectors, tiny_checkpoint
from treadle_engine.scheduling.plan import Chunk, StepPlan
from treadle_types.errors import ModelError

DEEPSEEK = {"mtp_block.": "", "post_norm": "shared_head.norm"}
QWEN = {
    "mtp_block": "layers.0",
    "enorm": "pre_fc_norm_embedding",
    "hnorm": "pre_fc_norm_hidden",
    "eh_proj": "fc",
    "post_norm": "norm",
}


def with_draft_head(folder, case="deepseek_v3", **sizes):
    """Saves a tiny checkpoint that has one. Returns transformers' model and its draft layer."""
    from transformers.modeling_layers import MtpLayer

    model = tiny_checkpoint(folder, CASES[case][0], **CASES[case][1] | sizes)
    last = model.model.layers[-1]
    head = MtpLayer(model.config, type(last), type(model.model.norm), 3)
    head.mtp_block.load_state_dict(last.state_dict())
    randomize_vectors(head)
    prefix, renames = ("mtp.", QWEN) if "qwen" in case else ("model.layers.4.", DEEPSEEK)
    weights = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    for name, tensor in head.state_dict().items():
        start = next((start for start in renames if name.startswith(start)), "")
        weights[prefix + renames.get(start, "") + name.removeprefix(start)] = tensor
    save_file(weights, folder / "model.safetensors")
    return model, head


@pytest.mark.parametrize("case", ["deepseek_v3", "glm4_moe", "qwen3_next"])
def test_the_draft_head_matches_transformers(tmp_path, case):
    model, head = with_draft_head(tmp_path, case)
    tokens, positions = torch.tensor([TOKENS[:31]]), torch.arange(30)[None]
    with torch.no_grad():
        states = model.model(tokens[:, :-1]).last_hidden_state
        mask = torch.full((30, 30), -torch.inf).triu(1)[None, None]
        rotary = model.model.rotary_emb(states, positions)
        expected = model.lm_head(head(model.model.embed_tokens(tokens[:, 1:]), states, rotary, mask, positions, None))[
            0
        ]
    load(tmp_path)  # it is passed over unless asked for
    ours, got = load(tmp_path, speculation="head"), []
    for start, end in ((0, 27), (27, 28), (28, 30)):
        ours.forward(StepPlan([Chunk(TOKENS[start:end], start, [3, 1])]))
        got.append(ours.draft(TOKENS[start + 1 : end + 1], range(end - start)).clone())
    assert (torch.cat(got) - expected).abs().max() < 1e-3


def test_a_checkpoint_with_no_draft_head_says_so(tmp_path):
    tiny_checkpoint(tmp_path)
    with pytest.raises(ModelError, match="has none"):
        load(tmp_path, speculation="head")
