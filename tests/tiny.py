"""Tiny random-weight checkpoints, built and saved by transformers."""

import shutil

import torch

from treadle_engine.weights.checkpoint import Checkpoint

TOKENIZER_SOURCE = "HuggingFaceTB/SmolLM2-135M-Instruct"
SIZES = {
    "vocab_size": 301,
    "hidden_size": 96,
    "intermediate_size": 136,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "initializer_range": 0.08,  # with the default, attention is so flat that broken rope passes
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}


def randomize_vectors(model):
    """transformers starts biases at 0 and norms at 1, where ignoring them would go unnoticed."""
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter += 0.2 * torch.randn_like(parameter)
        for name, tensor in model.state_dict().items():
            if name.endswith(("e_score_correction_bias", "expert_bias", "layer_scalar", "_proj_bias")):
                tensor += 0.1 * torch.randn_like(tensor)
    return model.eval()


def tiny_checkpoint(folder, family="llama", tokenizer=False, **config):
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    sizes = SIZES | ({"vocab_size": 49152} if tokenizer else {})
    model = randomize_vectors(AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **sizes | config)))
    model.save_pretrained(folder)
    if tokenizer:
        source = Checkpoint.open(TOKENIZER_SOURCE).folder
        for file in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copyfile(source / file, f"{folder}/{file}")
    return model
