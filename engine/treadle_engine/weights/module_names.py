"""The names of modules in families that differ from Llama, which both decoders and GGUF files are translated to."""

from collections.abc import Mapping

BLOOM_NAMES = {
    "embed_tokens": "word_embeddings",
    "embedding_norm": "word_embeddings_layernorm",
    "layers": "h",
    "self_attn": "self_attention",
    "qkv_proj": "query_key_value",
    "o_proj": "dense",
    "up_proj": "dense_h_to_4h",
    "down_proj": "dense_4h_to_h",
    "norm": "ln_f",
}
MPT_NAMES = {
    "embed_tokens": "wte",
    "layers": "blocks",
    "input_layernorm": "norm_1",
    "self_attn": "attn",
    "qkv_proj": "Wqkv",
    "o_proj": "out_proj",
    "post_attention_layernorm": "norm_2",
    "mlp": "ffn",
    "norm": "norm_f",
}
LFM2_NAMES = {
    "norm": "embedding_norm",
    "input_layernorm": "operator_norm",
    "post_attention_layernorm": "ffn_norm",
    "q_norm": "q_layernorm",
    "k_norm": "k_layernorm",
    "o_proj": "out_proj",
    "mlp": "feed_forward",
    "gate_proj": "w1",
    "up_proj": "w3",
    "down_proj": "w2",
    "e_score_correction_bias": "expert_bias",
}
MAMBA_NAMES = {"embed_tokens": "embeddings", "norm": "norm_f", "input_layernorm": "norm", "mamba": "mixer"}
JAMBA_NAMES = {"norm": "final_layernorm", "post_attention_layernorm": "pre_ff_layernorm", "mlp": "feed_forward"}


def translated(name: str, names: Mapping[str, str]) -> str:
    """A weight's name as Llama has it, with each part between dots replaced as `names` says."""
    return ".".join(names.get(part, part) for part in name.split("."))
