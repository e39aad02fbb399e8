# fmt: off
"""Mamba-1's selective scan. Each entry of its state decays at its own rate, so tokens are taken one at a time."""

import triton
import triton.language as tl


@triton.jit
def channel_scan(
    out, out_stride, queries, query_stride, keys, key_stride, values, value_stride, gates, gate_stride,
    rates, skip, state, state_stride, runs, channels,
    SIZE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):
    """A program holds COLUMNS channels of a sequence's state [SIZE, channels]. `runs` is as in `recurrent`."""
    channel, entry = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS), tl.arange(0, ROWS)
    in_channels, in_entries = channel < channels, entry < SIZE
    place = entry[:, None] * channels + channel[None, :]
    in_state = in_entries[:, None] & in_channels[None, :]
    rate, skipped = tl.load(rates + place, in_state, 0.0), tl.load(skip + channel, in_channels, 0.0)
    for index in range(tl.program_id(1), tl.load(runs), tl.num_programs(1)):
        run = runs + 1 + 4 * index
        first, count = tl.load(run).to(tl.int64), tl.load(run + 1)
        seq_state = state + tl.load(run + 2).to(tl.int64) * state_stride + place
        kept = tl.where(tl.load(run + 3) > 0, channels, 0)
        memory = tl.load(seq_state, in_state & (channel[None, :] < kept), 0.0)
        for at in range(0, count):
            row = first + at
            query = tl.load(queries + row * query_stride + entry, in_entries, 0.0).to(tl.float32)
            key = tl.load(keys + row * key_stride + entry, in_entries, 0.0).to(tl.float32)
            value = tl.load(values + row * value_stride + channel, in_channels, 0.0).to(tl.float32)
            gate = tl.load(gates + row * gate_stride + channel, in_channels, 0.0).to(tl.float32)
            exp_gate = tl.exp(-tl.abs(gate))
            step = tl.maximum(gate, 0.0) + tl.where(  # softplus, with a series for log1p near 0
                exp_gate < 1e-3, exp_gate - 0.5 * exp_gate * exp_gate, tl.log(1 + exp_gate)
            )
            memory = memory * tl.exp(rate * step[None, :]) + key[:, None] * (step * value)[None, :]
            y = tl.sum(memory * query[:, None], 0) + skipped * value
            tl.store(out + row * out_stride + channel, y, in_channels)
        tl.debug_barrier()  # every thread must have read the old state before it is overwritten
        tl.store(seq_state, memory, in_state)
