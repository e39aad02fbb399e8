// Mamba-1's selective scan, whose state has a decay for each channel and each of its entries.
#pragma once

// log(1 + exp(x)) = max(x, 0) + 2 atanh(z), where z = e / (2 + e) and e = exp(-|x|), so that z is at most 1/3.
INLINE F32 softplus(F32 x) {
  const F32 e = exp(-abs(x)), z = e / (e + 2.0f);
  F32 series = {};
  UNROLL for (int n = 13; n > 0; n -= 2) series = series * (z * z) + 1.0f / n;
  return 0.5f * (x + abs(x)) + 2.0f * z * series;
}

// A strip of channels keeps its state in the first-level cache over all of a sequence's tokens.
void channel_scan(const ChannelScan& op, Index rows) {
  constexpr Index kColumns = 128;
  const Index width = op.channels, size = op.state_size;
  for_sequences(op.batch, rows, op.state, size * width, ceil_div(width, kColumns), [&](Sequence s, Index strip) {
    const Index begin = strip * kColumns, end = std::min(width, begin + kColumns);
    for (Index i = 0; i < size && s.fresh; i++)
      std::memset(s.state + i * width + begin, 0, (end - begin) * sizeof(float));
    for (Index row = s.row; row < s.row + s.tokens; row++) {
      const float *query = op.queries + row * size, *key = op.keys + row * size;
      for (Index c = begin; c < end; c += kLanes) {
        const Index left = width - c;
        const F32 value = load(op.values + row * width + c, left);
        const F32 step = softplus(load(op.gates + row * width + c, left));
        F32 result = load(op.skip + c, left) * value;
        for (Index i = 0; i < size; i++) {
          const F32 decay = exp(load(op.rates + i * width + c, left) * step);
          const F32 updated = load(s.state + i * width + c, left) * decay + step * value * key[i];
          store(s.state + i * width + c, updated, left);
          result += updated * query[i];
        }
        store(op.out + row * width + c, result, left);
      }
    }
  });
}
