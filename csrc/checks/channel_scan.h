// Mamba-1's scan, in two steps, against its definition.
#pragma once

void check_channel_scan(const Kernels& kernels, Index channels, Index rows) {
  const Index size = 5;
  const Floats queries = randoms(rows * size), keys = randoms(rows * size), values = randoms(rows * channels),
               gates = randoms(rows * channels), skip = randoms(channels);
  Floats rates = randoms(size * channels), got(rows * channels), wanted = got, state(size * channels, NAN);
  for (float& rate : rates) rate = -std::exp(rate);
  const OneSequence sequence(rows);
  for (auto [row, count] : {std::pair<Index, Index>{0, rows / 2}, {rows / 2, rows - rows / 2}}) {
    kernels.channel_scan({got.data() + row * channels, queries.data() + row * size, keys.data() + row * size,
                          values.data() + row * channels, gates.data() + row * channels, rates.data(), skip.data(),
                          size, channels, state.data(), sequence.from(row)},
                         count);
  }
  std::vector<double> memory(size * channels);
  for (Index at = 0; at < rows * channels; at++) {
    const Index row = at / channels, c = at % channels;
    const double step = std::log1p(std::exp(gates[at]));
    wanted[at] = skip[c] * values[at];
    for (Index i = 0; i < size; i++) {
      double& kept = memory[i * channels + c];
      kept = kept * std::exp(rates[i * channels + c] * step) + keys[row * size + i] * step * values[at];
      wanted[at] += queries[row * size + i] * kept;
    }
  }
  expect("channel scan", got, wanted, 1e-4);
}
