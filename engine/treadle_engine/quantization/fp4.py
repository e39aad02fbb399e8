"""NVFP4 and MXFP4: the scales of weights as matrix units take them, and the rounding of inputs.

Both have E2M1 codes. NVFP4 has an E4M3 scale for each 16, and a second scale above those. MXFP4 has a power of two,
stored as E8M0, for each 32.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from treadle_engine.quantization.formats import FP4_LEVELS

NVFP4_GROUP, MXFP4_GROUP = 16, 32
TOP_OCTAVE = (448, 416, 384, 352, 320, 288, 256, 240)  # E4M3's largest number with each mantissa


def split_scales(scales: Tensor, group: int) -> tuple[Tensor, Tensor | None] | None:
    """Float32 `scales` [rows, groups] as bytes, with NVFP4's second scales [rows]. None if bytes cannot hold them.

    Fused layers have different second scales, which the loader has multiplied in. So each row's is found again, up to
    a power of two, as the one that makes all of its scales E4M3 numbers.
    """
    if group == MXFP4_GROUP:
        exponents = scales.clamp_min(2.0**-127).log2().round()
        is_exact = torch.allclose(exponents.exp2(), scales, rtol=1e-6, atol=2.0**-126)
        return ((exponents + 127).to(torch.uint8), None) if is_exact else None
    if group != NVFP4_GROUP or (scales < 0).any():
        return None
    largest = scales.amax(1, keepdim=True).clamp_min(1e-30)
    second = torch.zeros_like(largest)
    for top in TOP_OCTAVE:
        multiples = scales / (largest / top)
        fits = torch.isclose(multiples.to(torch.float8_e4m3fn).float(), multiples, rtol=1e-5, atol=0)
        second = torch.where(fits.all(1, keepdim=True), largest / top, second)
    return ((scales / second).to(torch.float8_e4m3fn), second[:, 0]) if second.all() else None


def round_to_fp4(x: Tensor, group: int) -> Tensor:
    """The values that float32 inputs [rows, inputs] have in a W4A4 product. NVFP4's second scale is each row's own."""
    groups = torch.unflatten(pad(x, (0, -x.shape[1] % group)), 1, (-1, group))
    largest = groups.abs().amax(2, keepdim=True)
    if group == MXFP4_GROUP:  # the largest becomes at least 3.5 and less than 7, as in compressed-tensors
        mantissas, exponents = largest.clamp_min(2.0**-124).frexp()
        scales = (exponents - 3.0 + (mantissas >= 0.875)).exp2()
    else:
        second = largest.amax(1, keepdim=True) / (6 * 448) + 1e-30
        scales = (largest / (6 * second)).clamp_min(2.0**-6).to(torch.float8_e4m3fn).float() * second
    scaled = (groups / scales).clamp(-max(FP4_LEVELS), max(FP4_LEVELS))
    steps = torch.where(scaled.abs() < 2, 0.5, torch.where(scaled.abs() < 4, 1.0, 2.0))
    return ((scaled / steps).round() * steps * scales).flatten(1)[:, : x.shape[1]]
