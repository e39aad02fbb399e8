"""Teaches Triton's interpreter bfloat16, which it keeps as uint16 and would compute on as such.

That is what models run in on a card, and int4 is decoded into it by a path of its own.
"""

from dataclasses import replace

import numpy as np
import torch
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle, _get_np_dtype

from treadle_engine.backends.triton.backend import TritonBackend


def widened(handle):
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def rounded(values):
    return TensorHandle(torch.tensor(values.astype(np.float32)).bfloat16().view(torch.uint16).numpy(), tl.bfloat16)


def teach(monkeypatch):
    builder, resolve_dtype = InterpreterBuilder, TritonBackend.resolve_dtype
    cast, convert, binary, dot = builder.cast_impl, builder.create_fp_to_fp, builder.binary_op, builder.create_dot

    def casting(self, source, target):
        if target.scalar == tl.bfloat16:
            return rounded(widened(source).data)
        if source.dtype.scalar == tl.bfloat16:
            return TensorHandle(widened(source).data.astype(_get_np_dtype(target)), target.scalar)
        return cast(self, source, target)

    def converting(self, source, target, rounding):
        if target.scalar != tl.bfloat16:
            return convert(self, source, target, rounding)
        return rounded(convert(self, source, tl.float32, None).data.view(np.float32))

    def computing(self, left, right, op):
        result = binary(self, widened(left), widened(right), op)
        return rounded(result.data) if left.dtype.scalar == tl.bfloat16 and result.data.dtype != bool else result

    def adopting(self, asked, stored):
        with monkeypatch.context() as patch:
            patch.setattr(self, "platform", replace(self.platform, interpreted=False, bfloat16=True))
            return resolve_dtype(self, asked, stored)

    monkeypatch.setattr(builder, "cast_impl", casting)
    monkeypatch.setattr(builder, "create_fp_to_fp", converting)
    monkeypatch.setattr(builder, "binary_op", computing)
    monkeypatch.setattr(builder, "create_dot", lambda self, a, b, *rest: dot(self, widened(a), widened(b), *rest))
    monkeypatch.setattr(builder, "get_bf16", lambda self, value: rounded(np.array([value])), raising=False)
    monkeypatch.setattr(TritonBackend, "resolve_dtype", adopting)
