"""Teaches Triton's interpreter `tl.dot_scaled` for FP4. Version 3.6 has none, and 3.9 reads E4M3 scales as E8M0."""

import numpy as np
import torch
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from treadle_engine.quantization.formats import FP4_LEVELS


def values(words, scales):
    """[rows, inputs], from bytes of two codes, the first in the low nibble, and from `scales` [rows, groups]."""
    levels = np.array(FP4_LEVELS, np.float32)[np.stack([words & 15, words >> 4], -1)]
    kind = torch.float8_e8m0fnu if scales.dtype.scalar == tl.uint8 else torch.float8_e4m3fn
    factors = torch.tensor(scales.data).view(kind).float().numpy()
    return (levels.reshape(*factors.shape, -1) * factors[..., None]).reshape(len(words), -1)


def teach(monkeypatch):
    own = getattr(InterpreterBuilder, "create_dot_scaled", None)

    def multiplying(self, left, left_scales, left_format, right, right_scales, *rest):
        if own and left_scales.dtype.scalar == tl.uint8:  # so Triton's own reading of the layout is tested too
            return own(self, left, left_scales, left_format, right, right_scales, *rest)
        product = values(left.data, left_scales) @ values(right.data.T, right_scales).T
        return TensorHandle(product + rest[-1].data, tl.float32)

    monkeypatch.setattr(InterpreterBuilder, "create_dot_scaled", multiplying, raising=False)
