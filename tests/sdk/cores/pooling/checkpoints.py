"""Tiny pooling checkpoints, saved by transformers with real tokenizers, and their sentence-transformers files."""

import json
import shutil

import torch

from tests.tiny import SIZES, TOKENIZER_SOURCE, randomize_vectors
from treadle_engine.weights.checkpoint import Checkpoint

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = [
    "A short one.",
    "",
    "  Spaces around,\tand a line\nbreak.  ",
    "Zürich's cafés — 東京は大きい 🙂",
    "The committee met on Tuesday to weigh the proposal, and adjourned without reaching a decision. " * 3,
]
ENCODER = {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 3, "initializer_range": 0.15}
BERT = ENCODER | {"intermediate_size": 72, "max_position_embeddings": 128}
FAMILIES = {  # the source of a tokenizer, and a config
    "bert": (MINILM, BERT),
    "distilbert": (MINILM, ENCODER | {"hidden_dim": 72, "max_position_embeddings": 128}),
    "roberta": ("FacebookAI/roberta-base", BERT | {"vocab_size": 50265, "type_vocab_size": 1}),
    "xlm-roberta": ("FacebookAI/xlm-roberta-base", BERT | {"vocab_size": 250002, "type_vocab_size": 1}),
    "camembert": ("FacebookAI/roberta-base", BERT | {"vocab_size": 50265, "type_vocab_size": 1}),
    "mpnet": ("FacebookAI/roberta-base", BERT | {"vocab_size": 50265}),
    "llama": (TOKENIZER_SOURCE, SIZES | ENCODER | {"vocab_size": 49152, "num_key_value_heads": 1, "pad_token_id": 2}),
}
FAMILIES["qwen3"] = (TOKENIZER_SOURCE, FAMILIES["llama"][1] | {"head_dim": 16})
LINEAR = {
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
}
LAYERS = {"layer_types": ["linear_attention", "full_attention"], "mlp_only_layers": [0, 1]}
FAMILIES["qwen3_next"] = (TOKENIZER_SOURCE, FAMILIES["qwen3"][1] | LINEAR | LAYERS)


def save_model(folder, family="bert", auto="AutoModel", **config):
    import transformers

    torch.manual_seed(0)
    source, sizes = FAMILIES[family]
    made = getattr(transformers, auto).from_config(transformers.AutoConfig.for_model(family, **sizes | config))
    randomize_vectors(made).save_pretrained(folder)
    shutil.copyfile(Checkpoint.open(source).folder / "tokenizer.json", folder / "tokenizer.json")
    pad = {MINILM: "[PAD]", TOKENIZER_SOURCE: "<|im_end|>"}.get(source, "<pad>")
    names = ["input_ids", "attention_mask", *(["token_type_ids"] if family == "bert" else [])]
    ends = {"sep_token": "[SEP]"} if source == MINILM else {}
    settings = {"tokenizer_class": "TokenizersBackend", "pad_token": pad, "model_input_names": names}
    write(folder / "tokenizer_config.json", settings | ends | {"model_max_length": 120})
    return made


def write(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content))


def save_modules(folder, *modules):
    """In the layout of most published checkpoints. Each module is a kind and its config."""
    listed = [{"idx": 0, "name": "0", "path": "", "type": "sentence_transformers.models.Transformer"}]
    for index, (kind, config) in enumerate(modules, 1):
        path = f"{index}_{kind}"
        listed.append({"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"})
        if config:
            write(folder / path / "config.json", config)
    write(folder / "modules.json", listed)


def pooling(**config):
    return "Pooling", {"word_embedding_dimension": ENCODER["hidden_size"], **config}
