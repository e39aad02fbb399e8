"""Reads safetensors checkpoints, plain or quantized. A matrix's format is told from its tensors' names and types."""

import math
from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor

from treadle_engine.quantization.formats import BLOCK, FLOAT_TYPES, CodedMatrix, Coding, round_up
from treadle_engine.weights.checkpoint import Checkpoint
from treadle_engine.weights.safetensors import bitsandbytes, methods
from treadle_engine.weights.safetensors.tensors import SafetensorsReader
from treadle_engine.weights.source import FLOATS, RawRows, Shape, StoredMatrix
from treadle_types.errors import ModelError

SCALE_TYPES = (*FLOATS, "F8_E4M3", "F8_E8M0", "U8")
AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # the nibble that holds each of eight neighbouring outputs
# Activations and caches are scaled as they come, so scales that were calibrated for them are not needed.
ACTIVATION_SCALES = (".input_scale", ".input_zero_point", ".input_global_scale", ".activation_scale", ".output_scale")
CACHE_SCALES = (".q_scale", ".k_scale", ".v_scale", ".kv_scale")
DERIVED = (".inv_freq", ".position_ids", ".weight_shape")  # they follow from the config
IGNORED_SUFFIXES = ACTIVATION_SCALES + CACHE_SCALES + DERIVED


class SafetensorsSource:
    """A `WeightSource` for floats, GPTQ, AWQ, compressed-tensors, FP8, MXFP4, ModelOpt and bitsandbytes."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._config = methods.quantization_config(checkpoint)
        self.method = methods.described_method(checkpoint)  # before the weights are downloaded
        self.files = checkpoint.weight_files()
        self._tensors = tensors = SafetensorsReader(checkpoint.name, self.files)
        # A side file counts only beside quantized tensors, as it is often copied along with dequantized weights.
        if self.method is None and any(name.endswith((".qweight", ".weight_scale")) for name in tensors.stored):
            self._config = methods.side_file_config(checkpoint)
            self.method = methods.checked_method(self._config)
        if any(name.endswith(tuple(bitsandbytes.LEVELS)) for name in tensors.stored):
            self.method = "bitsandbytes"  # its codes may be stored as floats
        elif all(dtype in FLOATS for dtype, shape in tensors.stored.values() if len(shape) > 1):
            self.method = None  # the same goes for a stale description in config.json
        self._fp4_inputs = methods.asks_for_fp4_inputs(self._config, tensors.stored)
        self.settings = repr([checkpoint.config, self._config.values])
        floats = [(math.prod(shape), dtype) for dtype, shape in tensors.stored.values() if dtype in FLOATS]
        self.dtype = FLOATS[max(floats, default=(0, "F32"))[1]]
        self.count = sum(
            math.prod(shape) * {"I32": 8, "U8": 2}.get(dtype, 1) for dtype, shape in tensors.stored.values()
        )

    def __contains__(self, name: str) -> bool:
        aliases = (name, f"{name}_packed", f"{name}_blocks", f"{name.removesuffix('weight')}qweight")
        return any(alias in self._tensors for alias in aliases)

    def shape(self, name: str) -> Shape:
        return self._tensors.stored.get(name, ("", ()))[1]

    def floats(self, name: str, shape: Shape) -> Tensor:
        return self._tensors.claim(name, shape)()

    def finish(self) -> list[str]:
        names = sorted(self._tensors.stored.keys() - self._tensors.claimed)
        unread = [name for name in names if not (name.endswith(IGNORED_SUFFIXES) or self._is_blank_bias(name))]
        self._tensors.close()
        return unread

    def _is_blank_bias(self, name: str) -> bool:
        """Whether this is one of the all-zero biases that AutoGPTQ adds to layers that had none."""
        quantized = name.endswith(".bias") and f"{name.removesuffix('bias')}qweight" in self._tensors
        return quantized and self._tensors.describe(name)[0] in FLOATS and not self._tensors.read(name).any()

    def matrix(self, name: str, shape: Shape, inputs: int) -> StoredMatrix:
        tensors, layer = self._tensors, name.removesuffix(".weight")
        if bitsandbytes.is_quantized(tensors, name):
            return bitsandbytes.read_matrix(tensors, name, shape, inputs)
        if f"{layer}.qweight" in tensors and len(shape) == 2:
            return self._awq(layer, *shape) if self.method == "awq" else self._gptq(layer, *shape)
        if f"{name}_blocks" in tensors:
            blocks = tensors.claim(f"{name}_blocks", (*shape[:-1], inputs // 32, 16), ["U8"])
            return self._scaled(name, f"{name}_scales", shape, "fp4", 4, lambda: _unpack(blocks().flatten(-2), 4))
        stored = f"{name}_packed" if f"{name}_packed" in tensors else name
        dtype, stored_shape = tensors.describe(stored)
        scale = self._scale_name(name)
        if dtype in FLOATS or scale not in tensors:
            floats = tensors.claim(stored, shape)
            number = FLOAT_TYPES[FLOATS[dtype]]
            raw = RawRows(lambda: floats().view(torch.uint8), inputs * number.itemsize, lambda rows: rows.view(number))
            return StoredMatrix(lambda: floats().reshape(-1, inputs), raw=raw)
        if dtype == "U8":
            nibbles = tensors.claim(stored, (*shape[:-1], inputs // 2), ["U8"])
            return self._scaled(name, scale, shape, "fp4", 4, lambda: _unpack(nibbles(), 4))
        if dtype == "I32":
            bits = 8 if stored_shape[-1:] == (-(-inputs // 4),) else 4
            words = tensors.claim(stored, (*shape[:-1], -(-inputs * bits // 32)), ["I32"])
            return self._scaled(name, scale, shape, "integer", bits, lambda: _unpack(words(), bits)[..., :inputs])
        codes = tensors.claim(stored, shape, ["I8", "F8_E4M3"])
        if dtype == "F8_E4M3":
            return self._scaled(name, scale, shape, "fp8", 8, lambda: codes().view(torch.uint8))
        bits = 4 if methods.scheme_values(self._config, "num_bits") == {4} else 8
        return self._scaled(name, scale, shape, "integer", bits, lambda: codes().view(torch.uint8) + (1 << bits - 1))

    def transposed_matrix(self, name: str, shape: Shape) -> StoredMatrix:
        """Qwen3-VL stacks its experts so, and in FP8 their scales too."""
        tensors, (*stack, inputs, rows) = self._tensors, shape
        if tensors.describe(name)[0] in FLOATS or (scale := self._scale_name(name)) not in tensors:
            return self.matrix(name, shape, rows)
        codes = tensors.claim(name, shape, ["F8_E4M3"])
        return self._scaled(name, scale, (*stack, rows, inputs), "fp8", 8, lambda: codes().view(torch.uint8).mT, True)

    def _scale_name(self, name: str) -> str:
        return f"{name}_scale_inv" if f"{name}_scale_inv" in self._tensors else f"{name}_scale"

    def _gptq(self, layer: str, rows: int, inputs: int) -> StoredMatrix:
        # A config's `dynamic` rules may give some layers the other width.
        bits = 8 if self._tensors.describe(f"{layer}.qweight")[1][:1] == (inputs // 4,) else 4
        words = self._tensors.claim(f"{layer}.qweight", (inputs * bits // 32, rows), ["I32"])
        group, scales, zeros = self._grouped(layer, rows, inputs, bits)
        if self._config.get("checkpoint_format", self._config.get("format")) != "gptq_v2":
            # The first format takes one from each code, a word at a time, so a zero borrows from its neighbour.
            zeros = zeros + (0x11111111 if bits == 4 else 0x01010101)
        zeros, order = _unpack(zeros, bits).T, self._order(f"{layer}.g_idx", inputs, group)
        return self._stored(layer, "integer", bits, group, lambda: _unpack(words().T, bits), scales, zeros, order)

    def _awq(self, layer: str, rows: int, inputs: int) -> StoredMatrix:
        def in_order(words: Tensor) -> Tensor:
            return torch.unflatten(_unpack(words, 4), 1, (-1, 8))[..., AWQ_ORDER].flatten(1).T

        words = self._tensors.claim(f"{layer}.qweight", (inputs, rows // 8), ["I32"])
        group, scales, zeros = self._grouped(layer, rows, inputs, 4)
        return self._stored(layer, "integer", 4, group, lambda: in_order(words()), scales, in_order(zeros))

    def _grouped(self, layer: str, rows: int, inputs: int, bits: int) -> tuple[int, Callable[[], Tensor], Tensor]:
        """What GPTQ and AWQ share: the group size, the scales, and each group's words of zero points."""
        if rows * bits % 32 or inputs * bits % 32:
            raise ModelError(f"{layer} of {self._tensors.owner} does not fill whole words of {bits}-bit codes")
        groups, group = self._groups(self._tensors.describe(f"{layer}.scales")[1][:1], inputs)
        scales = self._tensors.claim(f"{layer}.scales", (groups, rows))
        zeros = self._tensors.claim(f"{layer}.qzeros", (groups, rows * bits // 32), ["I32"])
        return group, lambda: scales().T.float(), zeros()

    def _scaled(
        self,
        name: str,
        scale: str,
        shape: Shape,
        levels: Literal["integer", "fp4", "fp8"],
        bits: int,
        codes: Callable[[], Tensor],
        transposed: bool = False,
    ) -> StoredMatrix:
        """Codes with a scale for the tensor, for each row, or for each group or block.

        `shape` and `codes` have a row for each output. `transposed` says that the stored scales have a column for it.
        """
        tensors, (*stack, rows, inputs) = self._tensors, shape
        found = tensors.describe(scale)[1]
        *_, bands, columns = (1, 1, *found) if len(found) > 1 else (math.prod(found), 1)
        if transposed := transposed and len(found) > 1:
            bands, columns = columns, bands
        groups, group = self._groups((columns,), inputs)
        band = self._part_size(bands, rows)
        grid = (groups, -(-rows // band)) if transposed else (-(-rows // band), groups)
        read = tensors.claim(scale, (*stack, *grid) if len(found) > 1 else None, SCALE_TYPES)
        if -(-rows // band) * groups * math.prod(stack) != math.prod(found):
            raise ModelError(f"{scale} of {tensors.owner} has shape {list(found)}, which does not fit its weight")
        # NVFP4 has a second scale: compressed-tensors divides by it, and NVIDIA's own tools multiply.
        factor = 1.0
        for suffix, power in (("_global_scale", -1), ("_scale_2", 1)):
            if name + suffix in tensors and math.prod(tensors.describe(name + suffix)[1]) == 1:
                factor = float(tensors.claim(name + suffix, None)().double() ** power)

        def by_row(values: Tensor) -> Tensor:
            return values.reshape(-1, bands, groups).repeat_interleave(band, 1)[:, :rows].flatten(0, 1)

        def scales() -> Tensor:
            values = read().mT if transposed else read()
            return by_row(torch.exp2(values - 127.0) if values.dtype == torch.uint8 else values.float()) * factor

        zeros = None
        if (zero_name := f"{name}_zero_point") in tensors:
            packed = tensors.describe(zero_name)[0] == "I32" and levels == "integer"
            stored = tensors.claim(
                zero_name, (-(-rows * bits // 32), groups) if packed else found, ["I32", "I8", *SCALE_TYPES]
            )()
            zeros = _unpack(stored.T, bits).T[:rows] if packed else by_row(stored.float()) + (1 << bits - 1)
        order = self._order(f"{name}_g_idx", inputs, group)
        return self._stored(name, levels, bits, group, lambda: codes().reshape(-1, inputs), scales, zeros, order)

    def _stored(
        self,
        name: str,
        levels: Literal["integer", "fp4", "fp8"],
        bits: int,
        group: int,
        codes: Callable[[], Tensor],
        scales: Callable[[], Tensor],
        zeros: Tensor | None,
        order: Tensor | None = None,
    ) -> StoredMatrix:
        centre = 1 << bits - 1
        if zeros is not None and (zeros == centre).all():
            zeros = None
        if group % 16 or (zeros is not None and levels != "integer"):
            raise ModelError(
                f"{name} of {self._tensors.owner} has groups of {group} or zero points that are not supported"
            )

        def read() -> CodedMatrix:
            found, scale = codes(), scales()
            if bits < 8 and found.max() >= 1 << bits:
                raise ModelError(f"{name} of {self._tensors.owner} holds codes of more than {bits} bits")
            offsets = None if zeros is None else scale * (centre - zeros.float())
            return (
                CodedMatrix(found, scale, offsets)
                if order is None
                else CodedMatrix(found[:, order], scale, offsets, order[None])
            )

        fp4_inputs = levels == "fp4" and self._fp4_inputs
        coding = Coding(levels, bits, group, zeros is not None, order is not None, fp4_inputs=fp4_inputs)
        return StoredMatrix(read, coding, b"" if order is None else order.numpy().tobytes())

    def _order(self, name: str, inputs: int, group: int) -> Tensor | None:
        """The inputs sorted by group [inputs], for act-order checkpoints. None if they are in order already."""
        if name not in self._tensors:
            return None
        labels = self._tensors.claim(name, (inputs,), ["I32", "I64"])()
        ordered, order = labels.sort(stable=True)
        if not (ordered == torch.arange(inputs) // group).all():
            raise ModelError(f"{name} of {self._tensors.owner} does not put {group} inputs in each group")
        return None if torch.equal(ordered, labels) else order.int()

    def _groups(self, count: Shape, inputs: int) -> tuple[int, int]:
        """How many groups a row must have, if it claims to have `count`, and their size."""
        size = self._part_size(math.prod(count), inputs)
        return -(-inputs // size), size if size < inputs else round_up(inputs, BLOCK)

    def _part_size(self, count: int, total: int) -> int:
        """The size of `count` parts of `total`. Only the config can tell where the last part is short."""
        named = [self._config.get(key) for key in ("group_size", "q_group_size", "weight_block_size")]
        for key in ("group_size", "block_structure"):
            named += methods.scheme_values(self._config, key)
        sizes = (size for entry in named for size in (entry if isinstance(entry, list | tuple) else [entry]))
        fitting = (size for size in sizes if type(size) is int and size > 0 and -(-total // size) == count)
        return next(fitting, max(1, total // max(1, count)))


def _unpack(words: Tensor, bits: int) -> Tensor:
    """Unpacks words into uint8 codes along the last axis, lowest bits first."""
    codes = words.contiguous().view(torch.uint8)
    return codes if bits == 8 else torch.stack([codes & 15, codes >> 4], -1).flatten(-2)
