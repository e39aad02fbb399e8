"""Chooses a model's dtype, and keeps the families whose activations do not fit in float16 from computing in it."""

import logging

import torch

from treadle_engine.backends.base import Backend
from treadle_engine.weights.checkpoint import Checkpoint
from treadle_types.errors import ModelError

# Prefixes of `model_type`. These add a scaled norm of each block's result to the residual, which grows past 65,504.
OVERFLOW_FLOAT16 = ("gemma2", "gemma3", "gemma4", "plamo2")

log = logging.getLogger("treadle")


def overflows_float16(checkpoint: Checkpoint) -> bool:
    text = checkpoint.config.get("text_config")
    kinds = [str(part.get("model_type")) for part in (checkpoint.config, text) if isinstance(part, dict)]
    return any(kind in ("glm4", "t5") or kind.startswith(OVERFLOW_FLOAT16) for kind in kinds)


def refuse_float16(checkpoint: Checkpoint) -> ModelError:
    return ModelError(f"the activations of {checkpoint.name} overflow float16; use dtype='bfloat16' or 'float32'")


def choose_dtype(
    checkpoint: Checkpoint, backend: Backend, requested: str, stored: str, keep_float32: bool = False
) -> str:
    """The model's dtype. A backend whose activations are float32 can keep any family's weights in float16.

    A card narrows a float32 checkpoint to bfloat16, unless `keep_float32`. Pooling models ask for that, since their
    vectors are stored and compared with those of other devices, and their scores would tie in 8 bits.

    A card without bfloat16 runs such a checkpoint in float16, or in float32 if its family overflows.
    """
    if keep_float32 and (requested, stored) == ("auto", "float32"):
        requested = stored
    dtype = backend.resolve_dtype(requested, stored)
    if dtype != "float16" or backend.buffer(1, 1).dtype != torch.float16:
        return dtype
    if overflows_float16(checkpoint):
        if requested != "auto":
            raise refuse_float16(checkpoint)
        wider = backend.resolve_dtype("auto", "bfloat16")
        return wider if wider != "float16" else backend.resolve_dtype("float32", stored)
    if (requested, stored) == ("auto", "bfloat16"):
        log.warning(
            "this card has no bfloat16, so %s runs in float16; if that overflows, use dtype='float32'", checkpoint.name
        )
    return dtype
