"""Random weights in any format, scaled so that a product's results are about as large as its inputs."""

import torch

from treadle_engine.quantization.formats import FLOAT_TYPES, CodedMatrix, MatrixFormat, Weight
from treadle_engine.quantization.fp4 import MXFP4_GROUP
from treadle_engine.quantization.quantize import quantize


def random_weight(form: MatrixFormat, device: torch.device) -> Weight:
    shape = form.experts * form.rows, form.inputs
    if (coding := form.coding) is None:
        floats = torch.empty(shape, dtype=FLOAT_TYPES.get(form.number, torch.bfloat16), device=device)
        floats.normal_(std=form.inputs**-0.5)
        return quantize(floats, form) if form.quantized else floats
    codes = torch.randint(1 << coding.bits, shape, dtype=torch.uint8, device=device)
    if coding.levels == "fp8":
        codes.masked_fill_(codes & 127 == 127, 0)  # that code is not a number
    size = {"fp4": 3, "fp8": 100, "iq4": 64}.get(coding.levels, 1 << coding.bits - 2) * form.inputs**0.5
    groups = 2, shape[0], -(-form.inputs // coding.group)
    scales, offsets = (torch.empty(groups, device=device).uniform_(0.5, 1.5) / size).bfloat16().float()
    if coding.fp4_inputs and coding.group == MXFP4_GROUP:  # the matrix units take only a real checkpoint's scales
        scales = scales.log2().round().exp2()
    elif coding.fp4_inputs:
        scales = (scales * size).to(torch.float8_e4m3fn).float() / size
    orders = [torch.randperm(form.inputs, dtype=torch.int32, device=device) for _ in range(form.experts)]
    return CodedMatrix(
        codes, scales, offsets if coding.offsets else None, torch.stack(orders) if coding.ordered else None
    )
