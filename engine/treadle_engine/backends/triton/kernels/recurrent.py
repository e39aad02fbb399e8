# fmt: off
"""The causal convolution and the scan of recurrent layers.

`runs` is a count and then, for each sequence, its first row, its row count, its state slot and its first position.
"""

import triton
import triton.language as tl


@triton.jit
def _load_inputs(x, x_stride, seq_state, time, column, count, position, width, TAPS: tl.constexpr):
    """Loads a sequence's inputs at these times. Negative times come from its state, or are zero at position 0."""
    inside = (time < count) & (column < width)
    new = tl.load(x + time.to(tl.int64) * x_stride + column, inside & (time >= 0), 0.0).to(tl.float32)
    earlier = inside & (time < 0) & (time >= tl.where(position > 0, -TAPS, 0))
    return new + tl.load(seq_state + (time + TAPS - 1) * width + column, earlier, 0.0)


@triton.jit
def convolve(
    out, out_stride, x, x_stride, weight, bias, state, state_stride, runs, width,
    TAPS: tl.constexpr, SILU: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):
    """Applies a depthwise causal convolution, and perhaps SiLU, to `x` [rows, width], and updates the state.

    `weight` is [TAPS, width]. `state` is [slots, (TAPS - 1) * width], each sequence's last inputs.
    """
    column, lane = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :], tl.arange(0, ROWS)[:, None]
    for index in range(tl.program_id(1), tl.load(runs), tl.num_programs(1)):
        run = runs + 1 + 4 * index
        first, count, position = tl.load(run).to(tl.int64), tl.load(run + 1), tl.load(run + 3)
        source, seq_state = x + first * x_stride, state + tl.load(run + 2).to(tl.int64) * state_stride
        for at in range(0, count, ROWS):
            y = tl.full((ROWS, COLUMNS), 0, tl.float32)
            for tap in tl.static_range(TAPS):
                time = at + lane + tap - (TAPS - 1)
                inputs = _load_inputs(source, x_stride, seq_state, time, column, count, position, width, TAPS)
                y += inputs * tl.load(weight + tap * width + column, column < width, 0.0)
            if bias is not None:
                y += tl.load(bias + column, column < width, 0.0)
            if SILU:
                y = y / (1 + tl.exp(-y))
            inside = (at + lane < count) & (column < width)
            tl.store(out + (first + at + lane) * out_stride + column, y, inside)
        last = _load_inputs(
            source, x_stride, seq_state, count + lane - (TAPS - 1), column, count, position, width, TAPS
        )
        tl.debug_barrier()  # every thread must have read the old state before it is overwritten
        tl.store(seq_state + lane * width + column, last, (lane < TAPS - 1) & (column < width))


@triton.jit
def _dot(left, right, EXACT: tl.constexpr):
    """A float32 product. Unless EXACT, it has the port's default precision, which is no worse than 16 bits."""
    return tl.dot(left, right, input_precision="ieee") if EXACT else tl.dot(left, right)


@triton.jit
def _invert_triangular(lower, t, s, EXACT: tl.constexpr):
    """Inverts I + `lower` [16, 16] by blocks of 2, 4, 8 and 16, which is more stable than a power series."""
    inverse = tl.where(t == s, 1.0, tl.where(t >> 1 == s >> 1, -lower, 0.0))
    for level in tl.static_range(1, 4):
        corner = tl.where((t >> (level + 1) == s >> (level + 1)) & (t >> level != s >> level), lower, 0.0)
        inverse -= _dot(_dot(inverse, corner, EXACT), inverse, EXACT)
    return inverse


@triton.jit
def scan(
    out, out_stride, qkv, stride, gates, gate_stride, rates, bias, skip, state, state_stride, runs,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY_SIZE: tl.constexpr, SIZE: tl.constexpr,
    KEY_TILE: tl.constexpr, COLUMNS: tl.constexpr, EXACT: tl.constexpr,
):
    """Runs the gated delta rule or, with `skip`, Mamba 2's scan, in chunks of 16 tokens as matrix products.

    `qkv` is [rows, 2 * KEY_HEADS * KEY_SIZE + HEADS * SIZE], `out` is [rows, HEADS * SIZE], and `state` is [slots,
    HEADS * KEY_SIZE * SIZE]. A program holds COLUMNS value columns of one head's state.
    """
    head = tl.program_id(0)
    lane, key_dim = tl.arange(0, 16), tl.arange(0, KEY_TILE)
    t, s = lane[:, None], lane[None, :]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    key_column = head // (HEADS // KEY_HEADS) * KEY_SIZE + key_dim[None, :]
    in_state = (key_dim[:, None] < KEY_SIZE) & (column < SIZE)
    for index in range(tl.program_id(2), tl.load(runs), tl.num_programs(2)):
        run = runs + 1 + 4 * index
        first, count = tl.load(run).to(tl.int64), tl.load(run + 1)
        seq_state = state + tl.load(run + 2).to(tl.int64) * state_stride
        seq_state += (head * KEY_SIZE + key_dim[:, None]) * SIZE + column
        recurrent = tl.load(seq_state, in_state & (column < tl.where(tl.load(run + 3) > 0, SIZE, 0)), 0.0)
        for at in range(0, count, 16):
            row, valid = first + at + lane, at + lane < count
            source = qkv + row[:, None] * stride
            in_keys, in_values = valid[:, None] & (key_dim[None, :] < KEY_SIZE), valid[:, None] & (column < SIZE)
            query = tl.load(source + key_column, in_keys, 0.0).to(tl.float32)
            key = tl.load(source + KEY_HEADS * KEY_SIZE + key_column, in_keys, 0.0).to(tl.float32)
            value = tl.load(source + 2 * KEY_HEADS * KEY_SIZE + head * SIZE + column, in_values, 0.0).to(tl.float32)
            gate = tl.load(gates + row * gate_stride + head, valid, 0.0).to(tl.float32) + tl.load(bias + head)
            exp_gate = tl.exp(-tl.abs(gate))
            dt = tl.maximum(gate, 0.0) + tl.where(  # softplus, with a series for log1p near 0
                exp_gate < 1e-3, exp_gate - 0.5 * exp_gate * exp_gate, tl.log(1 + exp_gate)
            )
            log_decay = tl.where(valid, dt, 0.0) * tl.load(rates + head)
            # A sum for each start token: subtracting two prefix sums would lose small decays after a large one.
            log_decay_between = tl.cumsum(tl.where(t > s, log_decay[:, None], 0.0), 0)
            decay = tl.where(t >= s, tl.exp(log_decay_between), 0.0)
            start_decay = tl.exp(tl.cumsum(log_decay, 0))[:, None]
            if skip is None:
                query *= tl.rsqrt((tl.sum(query * query, 1)[:, None] + 1e-6) * KEY_SIZE)
                key *= tl.rsqrt(tl.sum(key * key, 1)[:, None] + 1e-6)
                beta_logit = tl.load(gates + row * gate_stride + HEADS + head, valid, 0.0).to(tl.float32)
                beta = 1 / (1 + tl.exp(-beta_logit))[:, None]
                key_products = _dot(key, tl.trans(key), EXACT) * decay * beta
                delta = beta * (value - start_decay * _dot(key, recurrent, EXACT))
                inverse = _invert_triangular(tl.where(t > s, key_products, 0.0), t, s, EXACT)
                update = _dot(inverse, delta, EXACT)
            else:
                update = dt[:, None] * value
            scores = _dot(query, tl.trans(key), EXACT) * decay
            y = start_decay * _dot(query, recurrent, EXACT)
            y += _dot(scores, update, EXACT)
            if skip is not None:
                y += tl.load(skip + head) * value
            tl.store(out + row[:, None] * out_stride + head * SIZE + column, y, in_values)
            end_decay = tl.sum(tl.where(t == 15, decay, 0.0), 0)[:, None]
            recurrent *= tl.exp(tl.sum(log_decay, 0))
            recurrent += _dot(tl.trans(key), update * end_decay, EXACT)
        tl.store(seq_state, recurrent, in_state)
