# fmt: off
# ruff: noqa: SIM300, since an upper-case name here is a parameter
"""Matrix products in every number format, for one expert or many. `matrices.py` describes the layout.

The weights are the left operand of `tl.dot`, because matrix units take that one from registers, where it is
dequantized, and allow the right one to be as narrow as a few tokens.
"""

import triton
import triton.language as tl

from treadle_engine.backends.triton.kernels.numbers import activate, gated_input, magnitude, store, to_byte
from treadle_engine.quantization.formats import BNB_FP4_LEVELS, NF4_LEVELS

NF4, BNB_FP4 = tl.constexpr(tuple(NF4_LEVELS)), tl.constexpr(tuple(BNB_FP4_LEVELS))


@triton.jit
def _split_words(words):
    """int32 [rows, n] -> int16 [rows, 2 * n]. Both halves stay in one register, so this costs no instruction."""
    return tl.reshape(tl.join(words.to(tl.int16), (words >> 16).to(tl.int16)), (words.shape[0], 2 * words.shape[1]))


@triton.jit
def _look_up(codes, LEVELS: tl.constexpr):
    """The float32 entries of a table of 16, chosen in registers."""
    is_odd, is_upper, levels = codes & 1 != 0, codes & 2 != 0, tl.full(codes.shape, 0, tl.float32)
    for first in tl.static_range(0, 16, 4):
        lower = tl.where(is_odd, LEVELS.value[first + 1], LEVELS.value[first])
        upper = tl.where(is_odd, LEVELS.value[first + 3], LEVELS.value[first + 2])
        levels = tl.where(codes >= first, tl.where(is_upper, upper, lower), levels)
    return levels


@triton.jit
def decode(words, plane: tl.constexpr, CODE: tl.constexpr, TYPE: tl.constexpr):
    """Converts one plane of a tile of packed words to unscaled values of TYPE. A new number format is a case here."""
    if CODE == "int4":
        codes = (words >> 4 * plane) & 0x000F000F
        # Integer conversions are slow, so the code is placed in the mantissa of a power of two.
        if TYPE == tl.bfloat16:
            levels = _split_words(codes | 0x43004300).to(TYPE, bitcast=True) - 136
        elif TYPE == tl.float16:
            levels = _split_words(codes | 0x64006400).to(TYPE, bitcast=True) - 1032
        else:
            levels = (_split_words(codes) - 8).to(TYPE)
    elif CODE == "fp4":  # moved into a float16's fields, a code reads as 2 ** -14 times its value
        codes = words >> 4 * plane
        bits = _split_words((codes & 0x00070007) << 9 | (codes & 0x00080008) << 12)
        levels = (bits.to(tl.float16, bitcast=True) * 16384).to(TYPE)
    elif CODE == "iq4":  # the bytes of these constants are `IQ4_LEVELS`, from the lowest byte up
        codes = _split_words((words >> 4 * plane) & 0x000F000F).to(tl.int32)
        negative, positive = tl.where(codes < 4, -0x4052677F, -0x09152231), tl.where(codes < 12, 0x26190D01, 0x71594535)
        levels = ((tl.where(codes < 8, negative, positive) << 24 - 8 * (codes & 3)) >> 24).to(tl.float32).to(TYPE)
    elif CODE == "nf4":
        levels = _look_up(_split_words((words >> 4 * plane) & 0x000F000F), NF4).to(TYPE)
    elif CODE == "bnb_fp4":
        levels = _look_up(_split_words((words >> 4 * plane) & 0x000F000F), BNB_FP4).to(TYPE)
    elif CODE == "fp8 bits":  # likewise, for cards that have no fp8
        codes = words.to(tl.int16)
        levels = (((codes & 127) << 7 | (codes & 128) << 8).to(tl.float16, bitcast=True) * 256).to(TYPE)
    else:
        levels = words.to(TYPE)
    return levels


@triton.jit
def _unpack_float(words, HALF: tl.constexpr, STORED: tl.constexpr, TYPE: tl.constexpr):
    """The low (HALF = 0) or high 16-bit float of each int32, as TYPE."""
    if STORED == tl.bfloat16 and TYPE == tl.float32:
        half = (words & -0x10000 if HALF == 1 else words << 16).to(TYPE, bitcast=True)
    else:
        half = (words >> 16 * HALF).to(tl.int16).to(STORED, bitcast=True).to(TYPE)
    return half


@triton.jit
def _load_param(headers, stride, inside, INDEX: tl.constexpr, STORED: tl.constexpr, TYPE: tl.constexpr):
    """Loads the scale or offset INDEX of a slab's header. They are packed in int32, as Triton prefetches no less."""
    if STORED == tl.float32:
        param = tl.load(headers + INDEX * stride, inside).to(STORED, bitcast=True).to(TYPE)
    else:
        param = _unpack_float(tl.load(headers + INDEX // 2 * stride, inside), INDEX % 2, STORED, TYPE)
    return param


@triton.jit
def epilogue(
    out, y, bias, first, inside, width, scale,
    GATED: tl.constexpr, ACTIVATION: tl.constexpr, ACCUMULATE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):
    """Applies the bias, activation and gate to `y` [ROWS, COLUMNS], and stores it from column `first`.

    `out` is [ROWS, 1], a pointer to each row. With GATED, gate and up columns alternate.
    """
    column = first + tl.arange(0, COLUMNS)[None, :]
    if bias is not None:
        y += tl.load(bias + column, column < width, 0.0)
    if GATED:
        gates, ups = tl.split(tl.reshape(y, (ROWS, COLUMNS // 2, 2)))
        ups = gated_input(ups, ACTIVATION)
        pair = first // 2 + tl.arange(0, COLUMNS // 2)[None, :]
        store(out + pair, scale * activate(gates, ACTIVATION) * ups, inside & (pair < width // 2), ACCUMULATE)
    else:
        store(out + column, scale * activate(y, ACTIVATION), inside & (column < width), ACCUMULATE)


@triton.jit(do_not_specialize=["rows"])
def finish(
    out, out_stride, products, bias, rows, width, scale,
    SPLITS: tl.constexpr, GATED: tl.constexpr, ACTIVATION: tl.constexpr, ACCUMULATE: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):
    """Sums the split-K `products` [SPLITS, rows, width], and applies the epilogue."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    first = tl.program_id(1) * COLUMNS
    column = first + tl.arange(0, COLUMNS)[None, :]
    y = tl.full((ROWS, COLUMNS), 0, tl.float32)
    for split in tl.static_range(SPLITS):
        y += tl.load(products + (split * rows + row) * width + column, (row < rows) & (column < width), 0.0)
    out += row * out_stride
    epilogue(out, y, bias, first, row < rows, width, scale, GATED, ACTIVATION, ACCUMULATE, ROWS, COLUMNS)


@triton.jit
def _load_inputs(x, valid, input_scale, hadamard, first, inputs, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Loads [ROWS, COLUMNS] of `x`. With `input_scale`, scales them and applies the 64-wide Hadamard rotation."""
    column = first + tl.arange(0, COLUMNS)[None, :]
    values = tl.load(x + column, valid & (column < inputs), 0.0).to(tl.float32)
    if input_scale is not None:
        values = (values * tl.load(input_scale + column, column < inputs, 0.0)).to(x.dtype.element_ty)
        rotation = tl.load(hadamard + tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]).to(x.dtype.element_ty)
        blocks = tl.dot(tl.reshape(values, (ROWS * COLUMNS // 64, 64)), rotation, input_precision="ieee")
        values = tl.reshape(blocks, (ROWS, COLUMNS))
    return values


@triton.jit(do_not_specialize=["rows"])
def prepare(
    out, scales, sums, x, x_stride, input_scale, hadamard, rows, inputs, padded_inputs,
    GROUP: tl.constexpr, MAX_VALUE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):
    """Rotates `x` [rows, inputs] as its matrix was rotated, into `out` [rows, padded_inputs].

    With `scales`, it also quantizes to 8 bits. `scales` and `sums` are then [rows, padded_inputs // GROUP]; a GROUP of
    0 gives one scale a row.
    """
    row, first = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.program_id(1) * COLUMNS
    x += row * x_stride
    values = _load_inputs(x, row < rows, input_scale, hadamard, first, inputs, ROWS, COLUMNS)
    if scales is not None:
        if GROUP == 0:
            largest = tl.full((ROWS, COLUMNS), 0, tl.float32)
            for at in range(0, padded_inputs, COLUMNS):
                part = _load_inputs(x, row < rows, input_scale, hadamard, at, inputs, ROWS, COLUMNS)
                largest = tl.maximum(largest, magnitude(part))
            scale = tl.max(largest, 1)[:, None] / MAX_VALUE + 1e-30
            tl.store(scales + row, scale, row < rows)
            values /= scale
        else:
            groups = tl.reshape(values, (ROWS, COLUMNS // GROUP, GROUP))
            group = first // GROUP + tl.arange(0, COLUMNS // GROUP)[None, :]
            entry, inside = row * (padded_inputs // GROUP) + group, (row < rows) & (group < padded_inputs // GROUP)
            scale = tl.max(magnitude(groups), 2) / MAX_VALUE + 1e-30
            tl.store(scales + entry, scale, inside)
            if sums is not None:
                tl.store(sums + entry, tl.sum(groups, 2), inside)
            values = tl.reshape(groups / scale[:, :, None], (ROWS, COLUMNS))
        values = to_byte(values, out.dtype.element_ty)
    column = first + tl.arange(0, COLUMNS)[None, :]
    tl.store(out + row * padded_inputs + column, values, (row < rows) & (column < padded_inputs))


@triton.jit
def tile_expert(counts, experts, EXPERTS: tl.constexpr, ROWS: tl.constexpr):
    """This program's expert, which of that expert's tiles it has, and with `counts` where the expert's rows are listed.

    A program that is left without a tile gets an expert of `experts` or more.
    """
    tile = tl.program_id(0)
    if counts is not None:
        expert_ids = tl.arange(0, EXPERTS)
        count = tl.load(counts + expert_ids, expert_ids < experts, 0)
        tiles = (count + ROWS - 1) // ROWS
        before = tl.cumsum(tiles, 0) <= tile
        expert, listed_at = tl.sum(before.to(tl.int32), 0), tl.sum(tl.where(before, count, 0), 0)
        tile -= tl.sum(tl.where(before, tiles, 0), 0)
    else:
        expert, listed_at = tile % experts, 0
        tile //= experts
    return expert, tile, listed_at


@triton.jit
def tile_rows(counts, order, expert, tile, listed_at, rows, experts, ROWS: tl.constexpr):
    """The rows [ROWS] of the result that an expert's tile computes, and which of them exist."""
    rank = tile * ROWS + tl.arange(0, ROWS)
    if counts is not None:
        inside = rank < tl.load(counts + expert)
        row = tl.load(order + listed_at + rank, inside, 0)
    else:
        row = rank * experts + expert
        inside = row < rows
    return row, inside


@triton.jit(do_not_specialize=["rows", "slabs", "split_slabs"])
def multiply(
    out, out_stride, x, x_stride, x_scales, x_sums, words, headers, bias, counts, order,
    rows, top_k, experts, width, header_stride, inputs, slabs, split_slabs, scale,
    CODE: tl.constexpr, PLANES: tl.constexpr, PLANE: tl.constexpr, PARAMS: tl.constexpr, STORED: tl.constexpr,
    EXPERTS: tl.constexpr, GATED: tl.constexpr, ACTIVATION: tl.constexpr, ACCUMULATE: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STAGES: tl.constexpr,
):
    """Computes `out` [rows, width], whose row r is row r // top_k of `x` times one expert's matrix.

    With `counts` [experts], `order` [rows] lists the rows by expert. Otherwise row r uses expert r % experts. The
    grid's third axis is split-K over the slabs, and each split writes its own `rows` rows of `out`.
    """
    expert, tile, listed_at = tile_expert(counts, experts, EXPERTS, ROWS)
    if counts is not None:  # noqa: SIM102, as this test is made while compiling and the next while running
        if expert >= experts:
            return
    row, inside = tile_rows(counts, order, expert, tile, listed_at, rows, experts, ROWS)
    source = (tl.where(inside, row, 0) // top_k).to(tl.int64)
    expert = expert.to(tl.int64)
    first = tl.program_id(1) * COLUMNS
    WORDS: tl.constexpr = PLANE // 2 if PLANES == 4 else PLANE
    HEADER: tl.constexpr = PLANES * PARAMS // (1 if STORED == tl.float32 else 2)
    column, in_plane, word = first + tl.arange(0, COLUMNS), tl.arange(0, PLANE)[:, None], tl.arange(0, WORDS)[None, :]
    has_header, weight_row = column < header_stride, tl.minimum(column, width - 1).to(tl.int64)[:, None]
    if CODE == "float":
        words += (expert * width + weight_row) * inputs
    else:
        words += (expert * slabs * width + weight_row) * WORDS
        headers += expert * (slabs * HEADER if PARAMS > 0 else 1) * header_stride + column
    x += source[None, :] * x_stride + in_plane
    TYPE: tl.constexpr = x.dtype.element_ty
    BYTES: tl.constexpr = x_scales is not None
    SCALED: tl.constexpr = tl.float32 if BYTES else TYPE
    SUM: tl.constexpr = tl.int32 if TYPE == tl.int8 else tl.float32

    y = tl.full((COLUMNS, ROWS), 0, SUM if PARAMS == 0 else tl.float32)
    start = tl.program_id(2) * split_slabs
    for slab in tl.range(start, tl.minimum(start + split_slabs, slabs), num_stages=STAGES):  # prefetches scales too
        if CODE == "float":
            tile_words = tl.load(words + slab * WORDS + word, slab * WORDS + word < inputs, 0.0)
        else:
            tile_words = tl.load(words + tl.cast(slab, tl.int64) * width * WORDS + word)
        for plane in tl.static_range(PLANES):
            plane_index = slab * PLANES + plane
            levels = decode(tile_words, plane, CODE, TYPE)
            values = tl.load(x + plane_index * PLANE, plane_index * PLANE + in_plane < inputs, 0.0)
            if PARAMS > 0:
                header = headers + slab * HEADER * header_stride
                factor = _load_param(header, header_stride, has_header, plane * PARAMS, STORED, SCALED)[:, None]
                if PARAMS == 2:
                    offset = _load_param(header, header_stride, has_header, plane * PARAMS + 1, STORED, SCALED)[:, None]
                if not BYTES:
                    levels = levels * factor + offset if PARAMS == 2 else levels * factor
            if BYTES and PARAMS > 0:
                scale_index = source * (slabs * PLANES) + plane_index
                sums = tl.dot(levels, values, out_dtype=SUM).to(tl.float32)
                y += sums * factor * tl.load(x_scales + scale_index)[None, :]
                if PARAMS == 2:
                    y += offset * tl.load(x_sums + scale_index)[None, :]
            else:
                y = tl.dot(levels, values, y, input_precision="ieee", out_dtype=SUM)

    products = tl.trans(y.to(tl.float32))
    if PARAMS == 0:
        if headers is not None:
            products *= _load_param(headers, 0, has_header, 0, STORED, tl.float32)[None, :]
        if BYTES:
            products *= tl.load(x_scales + source)[:, None]
    if bias is not None:
        bias += expert * width
    out += (tl.program_id(2) * rows + row[:, None]).to(tl.int64) * out_stride
    epilogue(out, products, bias, first, inside[:, None], width, scale, GATED, ACTIVATION, ACCUMULATE, ROWS, COLUMNS)


@triton.jit(do_not_specialize=["first", "count"])
def dequantize(
    out, words, headers, first, count, width, header_stride, inputs,
    CODE: tl.constexpr, PLANES: tl.constexpr, PLANE: tl.constexpr, PARAMS: tl.constexpr, STORED: tl.constexpr,
    ROWS: tl.constexpr,
):
    """Writes one matrix's rows from `first` on to `out` [count, inputs]. A program has ROWS rows of one slab."""
    WORDS: tl.constexpr = PLANE // 2 if PLANES == 4 else PLANE
    HEADER: tl.constexpr = PLANES * PARAMS // (1 if STORED == tl.float32 else 2)
    row, slab = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.program_id(1).to(tl.int64)
    inside = row < count
    tile_words = tl.load(words + (slab * width + first + row) * WORDS + tl.arange(0, WORDS)[None, :], inside, 0)
    headers += slab * HEADER * header_stride + first + row
    for plane in tl.static_range(PLANES):
        values = decode(tile_words, plane, CODE, out.dtype.element_ty).to(tl.float32)
        values *= _load_param(headers, header_stride, inside, plane * PARAMS, STORED, tl.float32)
        if PARAMS == 2:
            values += _load_param(headers, header_stride, inside, 2 * plane + 1, STORED, tl.float32)
        column = (slab * PLANES + plane) * PLANE + tl.arange(0, PLANE)[None, :]
        tl.store(out + row.to(tl.int64) * inputs + column, values, inside & (column < inputs))


@triton.jit(do_not_specialize=["slabs"])
def gemv(
    out, out_stride, x, x_stride, words, headers, bias, chosen, top_k, width, slabs, scale,
    PLANE: tl.constexpr, PARAMS: tl.constexpr, STORED: tl.constexpr,
    GATED: tl.constexpr, ACTIVATION: tl.constexpr, ACCUMULATE: tl.constexpr, SLABS: tl.constexpr, COLUMNS: tl.constexpr,
):
    """`multiply` for int4, where each row is alone with its expert. `x` holds pairs of 16-bit inputs, as int32.

    Dequantizing for the matrix units would take longer than reading the weights. Here a masked code is reinterpreted as
    a subnormal float, and multiplied with no conversion. Threads divide the inputs among them, so no split-K launch is
    needed. `chosen` [rows] is each row's expert, or None.
    """
    row, first = tl.program_id(1).to(tl.int64), tl.program_id(0) * COLUMNS
    expert = 0 * row if chosen is None else tl.maximum(tl.load(chosen + row), 0).to(tl.int64)
    WORDS: tl.constexpr = PLANE // 2
    # The shift hides that the columns are contiguous, or the compiler would divide them among threads.
    column = ((2 * tl.arange(0, COLUMNS)) >> 1)[:, None, None]
    word = 4 * tl.arange(0, WORDS // 4)[None, None, :, None] + tl.arange(0, 4)[None, None, None, :]
    words += (expert * slabs * width + first) * WORDS + word
    headers += expert * slabs * 2 * PARAMS * width + first
    x += row // top_k * x_stride + word

    y = tl.full((COLUMNS, SLABS, WORDS // 4), 0, tl.float32)  # the products, times 2 ** -49
    for at in range(0, slabs, SLABS):
        slab = at + tl.arange(0, SLABS)[None, :, None]
        inside = slab < slabs
        slab = tl.minimum(slab, slabs - 1)  # past the end, the last slab is multiplied by zeros
        low = tl.load(words + (slab.to(tl.int64) * width * WORDS)[:, :, :, None] + column[:, :, :, None] * WORDS)
        high = low >> 16
        header = tl.broadcast_to(headers + slab * 2 * PARAMS * width + column, y.shape)
        for plane in tl.static_range(4):
            pairs = tl.load(x + ((4 * slab + plane) * WORDS)[:, :, :, None], inside[:, :, :, None], 0)
            even, odd = _unpack_float(pairs, 0, STORED, tl.float32), _unpack_float(pairs, 1, STORED, tl.float32)
            total = (even + odd) * 2.0**-49
            sums = (low & 15 << 4 * plane).to(tl.float32, bitcast=True) * (even * 2.0 ** (100 - 4 * plane)) - 8 * total
            sums += (high & 15 << 4 * plane).to(tl.float32, bitcast=True) * (odd * 2.0 ** (100 - 4 * plane))
            y += tl.sum(sums, 3) * _load_param(header, width, None, plane * PARAMS, STORED, tl.float32)
            if PARAMS == 2:
                y += tl.sum(total, 3) * _load_param(header, width, None, 2 * plane + 1, STORED, tl.float32)
    if bias is not None:
        bias += expert * width
    products, one = tl.sum(tl.sum(y, 2), 1)[None, :] * 2.0**49, tl.arange(0, 1)[:, None]
    out += row * out_stride + one
    epilogue(out, products, bias, first, one == 0, width, scale, GATED, ACTIVATION, ACCUMULATE, 1, COLUMNS)
