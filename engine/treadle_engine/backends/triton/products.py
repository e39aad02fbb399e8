"""The launches of matrix products and of mixtures of experts."""

from typing import Any, NamedTuple

import numpy as np
import torch
import triton.language as tl
from torch import Tensor

from treadle_engine.backends.base import Activation, Experts
from treadle_engine.backends.triton import tiles
from treadle_engine.backends.triton.device import Device, check_shape, strided
from treadle_engine.backends.triton.kernels import matmul, routing
from treadle_engine.backends.triton.kernels.fp4.inputs import round_inputs
from treadle_engine.backends.triton.kernels.fp4.matmul import multiply_scaled
from treadle_engine.backends.triton.matrices import FP4, MAX_VALUES, DeviceMatrix
from treadle_engine.backends.triton.tiles import Tile, power_of_two
from treadle_engine.quantization.formats import BLOCK, round_up
from treadle_engine.quantization.quantize import rotate

TYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}
# Without matrix units, a product of more rows costs more than writing its weights out for torch, which has them.
MAX_FMA_ROWS = 32
DEQUANTIZED_WEIGHTS = 1 << 25  # at a time; a whole head would take gigabytes


class Epilogue(NamedTuple):
    """What a product's kernel does to its result before storing it."""

    gated: bool = False
    activation: Activation = "none"
    scale: float = 1.0
    accumulate: bool = False

    @property
    def arguments(self) -> dict[str, Any]:
        flags = {"GATED": self.gated, "ACTIVATION": self.activation, "ACCUMULATE": self.accumulate}
        return {"scale": float(self.scale), **flags}


class ExpertAssignment(NamedTuple):
    """Which expert each row of a product's result is for."""

    chosen: Tensor  # int32 [rows * top_k], each row's expert
    order: Tensor  # int32 [rows * top_k], the rows sorted by expert
    counts: Tensor  # int32 [experts], the number of rows of each


class Product(NamedTuple):
    """What a product's kernel is given, whatever its number format."""

    out: Tensor
    matrix: DeviceMatrix
    epilogue: Epilogue
    pairs: ExpertAssignment | None

    @property
    def expert_rows(self) -> int:
        """The rows that a tile should hold: an expert's share, with room for routing that is uneven."""
        share = -(-len(self.out) // self.matrix.form.experts)
        return share + share // 2 if self.pairs else share


class Matmuls:
    """Chooses and launches the kernel for each matrix product."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._hadamard = rotate(torch.eye(BLOCK)).to(device.place)

    def linear(self, out: Tensor, x: Tensor, matrix: DeviceMatrix, epilogue: Epilogue) -> None:
        """Multiplies x [rows, inputs] into out [rows, outputs]. In a stack of experts, row r uses r % experts."""
        check_shape(x, len(out), matrix.form.inputs)
        check_shape(out, len(out), matrix.form.rows // (2 if epilogue.gated else 1))
        if not len(out):
            return
        x = x[: len(out)].clone() if x.data_ptr() == out.data_ptr() else x[: len(out)]
        if matrix.code != "float" or matrix.form.experts > 1:
            self._multiply(out, x, matrix, epilogue)
            return
        x, weight = x.to(matrix.operand), matrix.words.to(matrix.operand).T
        direct = out.dtype == x.dtype and matrix.bias is None and epilogue[:2] == (False, "none")
        if direct and epilogue.accumulate:
            out.addmm_(x, weight, alpha=epilogue.scale)
        elif direct and epilogue.scale == 1:
            torch.mm(x, weight, out=out)
        else:
            self._finish(out, (x @ weight)[None], matrix, epilogue)

    def first_rows(self, out: Tensor, x: Tensor, matrix: DeviceMatrix, count: Tensor) -> None:
        """Like `linear`, for only `count` rows. That is int32 [1] on the device, so a graph's replays may vary it."""
        check_shape(x, len(out), matrix.form.inputs)
        check_shape(out, len(out), matrix.form.rows)
        order = torch.arange(len(out), dtype=torch.int32, device=out.device)
        self._multiply(out, x, matrix, Epilogue(), ExpertAssignment(torch.zeros_like(order), order, count))

    def moe(
        self, out: Tensor, x: Tensor, experts: Experts, scale: float, router_input: Tensor, totals: Tensor | None
    ) -> None:
        device, (rows, width), top_k, rule = self._device, out.shape, experts.top_k, experts.routing
        count = experts.router.form.outputs
        check_shape(x, rows, experts.up.form.inputs)
        check_shape(out, rows, experts.down.form.outputs)
        if not rows:
            return
        logits, weights = device.empty(torch.float32, rows, count), device.empty(torch.float32, rows, top_k)
        pairs = ExpertAssignment(*(device.empty(torch.int32, size) for size in (rows * top_k, rows * top_k, count)))
        live_rows = device.feed("live", rows, 1, lambda live_rows: np.array([live_rows], np.int32))
        self.linear(logits, router_input, experts.router, Epilogue())

        tile = tiles.whole_rows(device.platform, count)
        arguments = pairs.chosen, weights, logits, rule.bias, rule.scales, live_rows, rows, count, top_k
        rule_arguments = rule.sigmoid, rule.normalize, rule.groups, rule.top_groups, power_of_two(top_k)
        device.launch(routing.route, tile.grid(rows, 1), *arguments, *rule_arguments, **tile.constants)
        device.launch(routing.permute, (count,), pairs.order, pairs.counts, totals, pairs.chosen, rows * top_k, 1024)

        hidden = device.empty(x.dtype, rows * top_k, experts.up.form.outputs)
        results = device.empty(x.dtype, rows * top_k, width)
        self._multiply(hidden, x[:rows], experts.up, Epilogue(experts.up.form.gated, experts.activation), pairs)
        self._multiply(results, hidden, experts.down, Epilogue(), pairs)
        tile = tiles.flat(device.platform, width)
        combining = *strided(out), results, weights, live_rows, width, float(scale), top_k
        device.launch(routing.combine, tile.grid(rows, width), *combining, **tile.constants)

    def _multiply(
        self, out: Tensor, x: Tensor, matrix: DeviceMatrix, epilogue: Epilogue, pairs: ExpertAssignment | None = None
    ) -> None:
        platform, form, rows = self._device.platform, matrix.form, len(out)
        if matrix.order is not None:
            expert = pairs.chosen if pairs else torch.arange(rows, device=out.device) % form.experts
            x = x.repeat_interleave(rows // len(x), 0).gather(1, matrix.order[expert])
        product = Product(out, matrix, epilogue, pairs)
        if matrix.operand == FP4:
            self._multiply_fp4(product, x)
            return
        x, x_scales, x_sums = self._prepare(x, matrix)
        if 2 * rows <= form.experts + 1 and platform.subnormals and _suits_gemv(matrix, x):
            self._gemv(out, x, matrix, epilogue, pairs)
            return
        if not platform.matrix_units and rows > MAX_FMA_ROWS and form.experts == 1 and not pairs:
            self._finish(out, self._dequantize_and_multiply(x, matrix)[None], matrix, epilogue)
            return

        uses_fma = (x.itemsize == 4 or not platform.matrix_units) and not platform.interpreted
        plane = matrix.plane or (32 if uses_fma else 128 if rows <= 32 * form.experts else 64)
        slab, weight_bytes = matrix.planes * plane, 0.5 if matrix.planes == 4 else matrix.words.itemsize
        self._launch_tiles(
            matmul.multiply,
            product,
            tiles.product(platform, product.expert_rows, slab, x.itemsize, weight_bytes),
            -(-matrix.depth // slab),
            *(*strided(x), x_scales, x_sums, matrix.words, matrix.headers),
            top_k=rows // len(x),
            header_stride=round_up(form.rows, 16),
            inputs=x.shape[1],
            **_decoding(matrix) | {"PLANE": plane},
        )

    def _multiply_fp4(self, product: Product, x: Tensor) -> None:
        """Rounds the inputs to the format of the weights, and multiplies on the matrix units."""
        device, matrix, depth = self._device, product.matrix, product.matrix.depth
        assert matrix.form.coding and matrix.headers is not None
        group = matrix.form.coding.group
        codes, scales = (device.empty(torch.uint8, len(x), depth // size) for size in (2, group))
        row_scales = None if matrix.row_scales is None else device.empty(torch.float32, len(x))
        tile = tiles.flat(device.platform, depth, 1 if row_scales is None else 4)
        rounding = codes, scales, row_scales, *strided(x), *x.shape, depth, group
        device.launch(round_inputs, tile.grid(len(x), depth), *rounding, **tile.constants)
        self._launch_tiles(
            multiply_scaled,
            product,
            tiles.fp4_product(device.platform, product.expert_rows),
            depth // matrix.plane,
            *(codes, scales.view(matrix.headers.dtype), row_scales, matrix.words, matrix.headers, matrix.row_scales),
            top_k=len(product.out) // len(x),
            SLAB=matrix.plane,
            GROUP=group,
        )

    def _launch_tiles(
        self, kernel: object, product: Product, tile: Tile, slabs: int, *operands: object, **named: object
    ) -> None:
        """Launches a kernel over the tiles of each expert's rows, and splits its slabs if those are too few."""
        device, (out, matrix, epilogue, pairs) = self._device, product
        form, rows = matrix.form, len(out)
        row_tiles, column_tiles = tile.grid(-(-rows // form.experts), form.rows)
        # Each expert's last tile may be short, and the programs that find no tile end at once.
        row_tiles = min(rows, rows // tile.rows + form.experts) if pairs else row_tiles * form.experts
        splits = 1 if form.experts > 1 or pairs else tiles.splits(device.platform, row_tiles * column_tiles, slabs)
        target = out if splits == 1 else device.empty(torch.float32, splits * rows, form.rows)
        device.launch(
            kernel,
            (row_tiles, column_tiles, splits),
            *(*strided(target), *operands, matrix.bias if splits == 1 else None),
            *((pairs.counts, pairs.order) if pairs else (None, None)),
            rows=rows,
            experts=form.experts,
            width=form.rows,
            slabs=slabs,
            split_slabs=-(-slabs // splits),
            EXPERTS=power_of_two(form.experts) if pairs else 1,
            STAGES=tile.stages,
            **named,
            **(epilogue if splits == 1 else Epilogue()).arguments,
            **tile.constants,
        )
        if splits > 1:
            self._finish(out, target.view(splits, rows, -1), matrix, epilogue)

    def _dequantize_and_multiply(self, x: Tensor, matrix: DeviceMatrix) -> Tensor:
        """The product [rows, the matrix's rows] by torch, with a part of the weights written out at a time."""
        device, width, inputs = self._device, matrix.form.rows, x.shape[1]
        step = round_up(-(-DEQUANTIZED_WEIGHTS // inputs), 16)
        products, scratch = device.empty(x.dtype, len(x), width), device.empty(x.dtype, min(step, width), inputs)
        tile_rows = tiles.elements(device.platform) // matrix.plane
        for first in range(0, width, step):
            weights = scratch[: width - first]
            grid = -(-len(weights) // tile_rows), matrix.words.shape[1]
            source = matrix.words, matrix.headers, first, len(weights), width, round_up(width, 16), inputs
            device.launch(matmul.dequantize, grid, weights, *source, **_decoding(matrix), ROWS=tile_rows)
            torch.mm(x, weights.T, out=products[:, first : first + step])
        return products

    def _gemv(
        self, out: Tensor, x: Tensor, matrix: DeviceMatrix, epilogue: Epilogue, pairs: ExpertAssignment | None
    ) -> None:
        width, slabs = matrix.form.rows, matrix.words.shape[1]
        tile = tiles.gemv(self._device.platform, slabs, matrix.plane)
        self._device.launch(
            matmul.gemv,
            (width // tile.columns, len(out)),
            *(*strided(out), *strided(x.view(torch.int32)), matrix.words, matrix.headers, matrix.bias),
            *(pairs.chosen if pairs else None, len(out) // len(x), width, slabs),
            PLANE=matrix.plane,
            PARAMS=matrix.params,
            STORED=TYPES[matrix.param_dtype],
            SLABS=tile.rows,
            COLUMNS=tile.columns,
            **epilogue.arguments,
            **tile.options,
        )

    def _prepare(self, x: Tensor, matrix: DeviceMatrix) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """The inputs as they are multiplied and, if that is as bytes, their scales and the sums that offsets need."""
        device, in_bytes = self._device, matrix.operand.itemsize == 1
        if matrix.input_scale is None and not in_bytes:
            return x.to(matrix.operand), None, None
        groups = len(x), matrix.depth // matrix.plane if matrix.params else 1
        prepared = device.empty(matrix.operand, len(x), matrix.depth)
        scales = device.empty(torch.float32, *groups) if in_bytes else None
        sums = device.empty(torch.float32, *groups) if in_bytes and matrix.params == 2 else None
        tile = tiles.flat(device.platform, max(matrix.depth, BLOCK), 1 if matrix.params else 4)
        sources = *strided(x), matrix.input_scale, self._hadamard, *x.shape, matrix.depth
        rounding = matrix.plane if matrix.params else 0, MAX_VALUES.get(matrix.operand, 0)
        device.launch(
            matmul.prepare, tile.grid(*prepared.shape), prepared, scales, sums, *sources, *rounding, **tile.constants
        )
        return prepared, scales, sums

    def _finish(self, out: Tensor, products: Tensor, matrix: DeviceMatrix, epilogue: Epilogue) -> None:
        splits, rows, width = products.shape
        tile = tiles.flat(self._device.platform, width)
        arguments = *strided(out), products, matrix.bias, rows, width
        constants = {"SPLITS": splits, **epilogue.arguments, **tile.constants}
        self._device.launch(matmul.finish, tile.grid(rows, width), *arguments, **constants)


def _decoding(matrix: DeviceMatrix) -> dict[str, Any]:
    """The constants with which a kernel reads a matrix's codes and headers."""
    sizes = {"PLANES": matrix.planes, "PLANE": matrix.plane, "PARAMS": matrix.params}
    return {"CODE": matrix.code, "STORED": TYPES[matrix.param_dtype], **sizes}


def _suits_gemv(matrix: DeviceMatrix, x: Tensor) -> bool:
    pairable = x.itemsize == 2 and x.shape[1] == matrix.depth and x.stride(0) % 2 == x.storage_offset() % 2 == 0
    return matrix.code == "int4" and matrix.params > 0 and matrix.form.rows % 16 == 0 and pairable
