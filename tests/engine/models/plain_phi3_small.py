"""A tiny Phi-3-small in plain torch with a dense mask, since transformers has no module to compare with."""

import json
import math
from types import SimpleNamespace

import torch
from safetensors.torch import save_file
from torch import nn

from tests.tiny import randomize_vectors

CONFIG = {
    "model_type": "phi3small",
    "architectures": ["Phi3SmallForCausalLM"],
    "auto_map": {"AutoModelForCausalLM": "modeling_phi3_small.Phi3SmallForCausalLM"},
    "attention_bias": False,  # as published; its code ignores this
    "blocksparse_block_size": 16,
    "blocksparse_homo_head_pattern": False,
    "blocksparse_num_local_blocks": 2,
    "blocksparse_vert_stride": 3,
    "dense_attention_every_n_layers": 2,
    "dummy_token_indices": [1, 150, 300],
    "eos_token_id": 2,
    "ff_intermediate_size": 80,
    "gegelu_limit": 20.0,
    "hidden_act": "gegelu",
    "hidden_size": 96,
    "layer_norm_epsilon": 1e-5,
    "max_position_embeddings": 512,
    "mup_attn_multiplier": 4.0,
    "mup_embedding_multiplier": 10.0,
    "mup_use_scaling": True,
    "mup_width_multiplier": 2.0,
    "num_attention_heads": 4,
    "num_hidden_layers": 3,
    "num_key_value_heads": 2,
    "rope_embedding_base": 1000,
    "rope_position_scale": 1.0,
    "rope_scaling": None,
    "vocab_size": 301,
}


def rotate(x, config):
    """x is [heads, tokens, size]."""
    tokens, size = x.shape[1:]
    frequencies, gain = config.rope_embedding_base ** -(torch.arange(0, size, 2) / size), 1
    if scaling := config.rope_scaling:
        original = scaling["original_max_position_embeddings"]
        kind = "long" if tokens > original else "short"
        usual = math.sqrt(1 + math.log(config.max_position_embeddings / original, original)) if kind == "long" else 1
        frequencies, gain = frequencies / torch.tensor(scaling[f"{kind}_factor"]), scaling.get(f"{kind}_mscale", usual)
    else:
        frequencies = frequencies * config.rope_position_scale
    angles = torch.arange(tokens)[:, None] * frequencies
    turned = torch.complex(*x.chunk(2, -1)) * torch.polar(torch.ones_like(angles), angles) * gain
    return torch.cat([turned.real, turned.imag], -1)


def visible(config, layer, tokens):
    """[heads, queries, keys]"""
    heads, every = config.num_attention_heads, config.dense_attention_every_n_layers
    mask = torch.ones(heads, tokens, tokens, dtype=torch.bool).tril()
    if every and (layer + 1) % every == 0:
        return mask
    size, stride = config.blocksparse_block_size, config.blocksparse_vert_stride
    local = config.blocksparse_num_local_blocks
    for head in range(heads):
        shift = 0 if config.blocksparse_homo_head_pattern else head * max(1, stride // heads)
        for block in range(-(-tokens // size)):
            if (block + shift + 1) % stride:
                mask[head, (block + local) * size :, block * size : (block + 1) * size] = 0
    return mask


class Layer(nn.Module):
    def __init__(self, config, index):
        super().__init__()
        self.config, self.index, width, inner = config, index, config.hidden_size, config.ff_intermediate_size
        self.size = width // config.num_attention_heads
        self.input_layernorm, self.post_attention_layernorm = nn.LayerNorm(width), nn.LayerNorm(width)
        qkv = nn.Linear(width, width + 2 * config.num_key_value_heads * self.size)
        self.self_attn = nn.ModuleDict({"query_key_value": qkv, "dense": nn.Linear(width, width)})
        self.mlp = nn.ModuleDict({"up_proj": nn.Linear(width, 2 * inner), "down_proj": nn.Linear(inner, width)})
        qkv.weight.data *= 2
        self.mlp.up_proj.weight.data[:4] *= 40  # so that some gates and ups pass the limit
        self.mlp.down_proj.weight.data[:, :2] /= 100

    def forward(self, x):
        config, group = self.config, self.config.num_attention_heads // self.config.num_key_value_heads
        qkv = self.self_attn.query_key_value(self.input_layernorm(x)).view(len(x), -1, group + 2, self.size)
        queries, keys, values = (
            part.expand(-1, -1, group, -1).flatten(1, 2).transpose(0, 1) for part in qkv.split([group, 1, 1], 2)
        )
        scale = config.mup_attn_multiplier / self.size if config.mup_use_scaling else self.size**-0.5
        scores = rotate(queries, config) @ rotate(keys, config).mT * scale
        weights = scores.masked_fill(~visible(config, self.index, len(x)), -torch.inf).softmax(-1)
        x = x + self.self_attn.dense((weights @ values).transpose(0, 1).flatten(1))
        both = self.mlp.up_proj(self.post_attention_layernorm(x))
        gates, ups = both[:, 0::2].clamp(max=20), both[:, 1::2].clamp(-20, 20)
        return x + self.mlp.down_proj(gates * torch.sigmoid(1.702 * gates) * (ups + 1))


class PlainPhi3Small(nn.Module):
    """Called as a transformers model is, on one sequence."""

    def __init__(self, config):
        super().__init__()
        self.settings, self.model = config, nn.Module()
        self.model.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.model.embed_tokens.weight.data *= 0.05
        self.model.layers = nn.Sequential(*(Layer(config, index) for index in range(config.num_hidden_layers)))
        self.model.final_layernorm = nn.LayerNorm(config.hidden_size)

    def forward(self, ids):
        config, model = self.settings, self.model
        x = model.final_layernorm(model.layers(model.embed_tokens(ids[0]) * (config.mup_embedding_multiplier or 1)))
        logits = x @ model.embed_tokens.weight.T / (config.mup_width_multiplier or 1)
        logits[:, config.dummy_token_indices] = -torch.inf
        return SimpleNamespace(logits=logits[None])


def phi3_small_checkpoint(folder, **changes):
    torch.manual_seed(0)
    model = randomize_vectors(PlainPhi3Small(SimpleNamespace(**CONFIG | changes)))
    derived = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(12)}
    save_file(model.state_dict() | derived, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(CONFIG | changes))
    return model


def distance(ours, theirs, reduce=torch.max):
    """The largest difference in log-probability, but for dummy tokens, which must have no probability."""
    dummy = theirs == -torch.inf
    assert dummy.any() and (ours[dummy] < -1e20).all() and ours.isfinite().all()
    return reduce((ours - theirs)[~dummy].abs())
