"""The decoder families, each written as its differences from Llama.

To add one, write a function from a `Config` to a `DecoderSpec` under `@family` (see `dense.py`). Importing its module
here registers it.
"""

from treadle_engine.models.families import alibi, dense, gemma, hybrid, multimodal, phi3_small, sparse
from treadle_engine.models.families.registry import FAMILIES, decoder_spec

__all__ = ["FAMILIES", "alibi", "decoder_spec", "dense", "gemma", "hybrid", "multimodal", "phi3_small", "sparse"]
