// Checks of attention and of recurrent layers.
#pragma once

// Rows from `first_row` on, each attending to the keys that `sees(row, key, head)`.
Floats plain_attention(const Floats& qkv, Heads heads, Index first_row, const auto& sees) {
  const Index width = (heads.queries + 2 * heads.keys) * heads.size, rows = qkv.size() / width;
  Floats out;
  for (Index row = first_row; row < rows; row++) {
    for (Index head = 0; head < heads.queries; head++) {
      std::vector<double> sum(heads.size);
      double total = 0;
      for (Index key = 0; key < rows; key++) {
        if (!sees(row, key, head)) continue;
        const float* k = &qkv[key * width + (heads.queries + head * heads.keys / heads.queries) * heads.size];
        const double weight =
            std::exp(0.5 * std::inner_product(k, k + heads.size, &qkv[row * width + head * heads.size], 0.0));
        for (Index c = 0; c < heads.size; c++) sum[c] += weight * k[heads.keys * heads.size + c];
        total += weight;
      }
      for (double value : sum) out.push_back(value / total);
    }
  }
  return out;
}

void check_attention(const Kernels& kernels, Number number, Heads heads, Index length, Index rows, Index window,
                     BlockSparsity sparsity = {}) {
  const Index width = (heads.queries + 2 * heads.keys) * heads.size, half = heads.size / 2, first = length - rows;
  std::vector<int32_t> positions(length), tables(length), pages(ceil_div(length, kPageTokens));
  std::iota(positions.begin(), positions.end(), 0);
  std::iota(pages.rbegin(), pages.rend(), 0);
  std::vector<uint8_t> cache(pages.size() * heads.keys * head_page_bytes(heads.size, bytes_of(number)), 0xff);
  Floats qkv = randoms(length * width), rotated = qkv, frequencies = randoms(half), angles(length * heads.size);
  for (Index row = 0; row < length; row++) {
    for (Index i = 0; i < (heads.queries + heads.keys) * half; i++) {
      const Index at = row * width + i / half * heads.size + i % half;
      const double cos = std::cos(row * frequencies[i % half]), sin = std::sin(row * frequencies[i % half]);
      rotated[at] = qkv[at] * cos - qkv[at + half] * sin, rotated[at + half] = qkv[at + half] * cos + qkv[at] * sin;
    }
  }
  Floats got(rows * heads.queries * heads.size);
  Batch batch{positions.data(), tables.data(), pages.data()};
  kernels.rotary({angles.data(), positions.data(), frequencies.data(), half, 1}, length);
  kernels.rope({qkv.data(), angles.data(), nullptr, nullptr, 0, heads, {cache.data(), number}, batch}, length);
  batch.positions += first;
  std::vector<int32_t> unread(rows, 1);
  if (rows) unread.back() = 0;
  batch.unread = unread.data();
  Attention op{got.data(), qkv.data() + first * width, heads, {cache.data(), number}, batch, 0.5f, window};
  op.sparsity = sparsity;
  kernels.attention(op, rows);
  const auto sees = [&](Index row, Index key, Index head) {
    const auto [block, local, stride, offset, step] = sparsity;
    return key <= row && (!window || key > row - window) &&
           (!block || row / block - key / block < local || (key / block + offset + head * step) % stride == 0);
  };
  expect("attention", got, plain_attention(rotated, heads, first, sees), cache_tolerance(number));
}

void check_encoder_attention(const Kernels& kernels, Heads heads, Index sequences, Index length) {
  const Floats qkv = randoms(sequences * length * (heads.queries + 2 * heads.keys) * heads.size);
  Floats got(sequences * length * heads.queries * heads.size);
  std::vector<int32_t> starts(sequences * length);
  for (Index row = 0; row < sequences * length; row++) starts[row] = row / length * length;
  const auto expected =
      plain_attention(qkv, heads, 0, [&](Index a, Index b, Index) { return a / length == b / length; });
  for (bool rounded : {false, true}) {
    kernels.encoder_attention({got.data(), qkv.data(), heads, 0.5f, starts.data(), rounded}, sequences * length);
    expect("encoder attention", got, expected, rounded ? 5e-2 : 1e-5);
  }
}

// One sequence from its start, in pages of its own.
struct OneSequence {
  std::vector<int32_t> positions, zeros, pages;
  explicit OneSequence(Index rows) : positions(rows), zeros(rows), pages(ceil_div(rows, kPageTokens)) {
    std::iota(positions.begin(), positions.end(), 0);
    std::iota(pages.rbegin(), pages.rend(), 0);
  }
  Batch from(Index row) const { return {positions.data() + row, zeros.data(), pages.data(), nullptr, zeros.data()}; }
};

// Latent attention is plain attention with a key head for each query head. Values are padded to the keys' size.
void check_latent(const Kernels& kernels, Number number, Index rows, bool expands) {
  const Index heads = 3, rank = 21, rope_dim = 6, plain = 5, value_size = 7, width = 4;
  const Index query_size = plain + rope_dim, size = expands ? query_size : rank + rope_dim;
  const TestMatrix down(Number::float32, false, 1, heads * query_size + rank + rope_dim, width),
      expand(Number::float32, false, 1, heads * (plain + value_size), rank),
      absorb(Number::float32, false, heads, rank, plain), values(Number::float32, false, heads, value_size, rank);
  const OneSequence sequence(rows);
  std::vector<uint8_t> pages(sequence.pages.size() * page_bytes(round_up(rank + rope_dim, 16), bytes_of(number)), 0xff);
  Floats x = randoms(rows * width), weight = randoms(rank), rotary(rows * rope_dim), qkv(rows * 3 * heads * size),
         queries(rows * heads * query_size), got(rows * heads * value_size), wanted;
  for (Index r = 0; r < rows; r++) {
    std::fill_n(&rotary[r * rope_dim], rope_dim / 2, 1.0f);
    Floats y = down.apply(&x[r * width], 0);
    float* token = &y[heads * query_size];
    const double length = std::sqrt(std::inner_product(token, token + rank, token, 0.0) / rank + 0.01);
    for (Index c = 0; c < rank; c++) token[c] *= weight[c] / length;
    const Floats expanded = expand.apply(token, 0);
    for (Index head = 0; head < heads; head++) {
      float *query = &qkv[(r * 3 * heads + head) * size], *key = query + heads * size, *value = key + heads * size;
      const float* own = &expanded[head * (plain + value_size)];
      const Floats absorbed = absorb.apply(&y[head * plain], head);
      query = std::copy_n(expands ? &y[head * plain] : absorbed.data(), size - rope_dim, query);
      std::copy_n(&y[heads * plain + head * rope_dim], rope_dim, query);
      std::copy_n(token + rank, rope_dim, std::copy_n(expands ? own : token, size - rope_dim, key));
      const Floats projected = values.apply(token, head);
      std::copy_n(expands ? own + plain : projected.data(), value_size, value);
    }
  }
  const Floats whole =
      plain_attention(qkv, {heads, heads, size}, 0, [](Index row, Index key, Index) { return key <= row; });
  for (size_t i = 0; i < whole.size(); i++)
    if (Index(i % size) < value_size) wanted.push_back(whole[i]);
  const Cache cache{pages.data(), number};
  kernels.latent_prepare({queries.data(), x.data(), rotary.data(), down.m, Matrix{}, nullptr, weight.data(), 0.01f,
                          heads, rank, plain, rope_dim, cache, sequence.from(0)},
                         rows);
  kernels.latent_attention(
      {got.data(), queries.data(), expand.m, absorb.m, values.m, expands, rope_dim, cache, sequence.from(0), 0.5f},
      rows);
  expect("latent attention", got, wanted, 2 * cache_tolerance(number));
}

// A convolution, a scan and a gate, in two steps.
void check_recurrent(const Kernels& kernels, bool delta, Index size, Index rows) {
  const Index heads = 2, key = 5, taps = 3, width = 2 * key + heads * size, gate_width = heads * (1 + delta);
  const Floats x = randoms(rows * width), weight = randoms(taps * width), gates = randoms(rows * gate_width),
               rates = {-0.3f, -1}, bias = randoms(heads);
  Floats qkv(rows * width), got(rows * heads * size), wanted = got, recent((taps - 1) * width, NAN),
                                                      state(heads * key * size, NAN);
  const OneSequence sequence(rows);
  for (auto [row, count] : {std::pair<Index, Index>{0, rows / 2}, {rows / 2, rows - rows / 2}}) {
    kernels.causal_conv({qkv.data() + row * width, x.data() + row * width, weight.data(), nullptr, width, taps,
                         recent.data(), sequence.from(row)},
                        count);
    kernels.scan(
        {got.data() + row * heads * size, qkv.data() + row * width, gates.data() + row * gate_width, 1, heads, key,
         size, rates.data(), bias.data(), delta ? nullptr : bias.data(), state.data(), sequence.from(row)},
        count);
  }
  kernels.blend({got.data(), got.data(), x.data(), heads * size, heads * size, heads * size, width, false,
                 Activation::tanh, 2, false},
                rows);
  std::vector<double> memory(heads * key * size);
  for (Index r = 0; r < rows; r++) {
    std::vector<double> y(width);
    for (Index c = 0; c < width; c++) {
      for (Index tap = std::max<Index>(0, taps - 1 - r); tap < taps; tap++)
        y[c] += weight[tap * width + c] * x[(r - taps + 1 + tap) * width + c];
      y[c] = silu(y[c]);
    }
    for (Index part = 0; part < 2 && delta; part++) {
      const double squares =
          std::inner_product(&y[part * key], &y[part * key + key], &y[part * key], 1e-6) * (part ? 1 : key);
      for (Index i = 0; i < key; i++) y[part * key + i] /= std::sqrt(squares);
    }
    for (Index c = 0; c < heads * size; c++) {
      const float* gate = &gates[r * gate_width + c / size];
      const double step = std::log1p(std::exp(*gate + bias[c / size])), value = y[2 * key + c];
      double *column = &memory[c * key], recalled = 0, result = delta ? 0 : bias[c / size] * value;
      for (Index i = 0; i < key; i++) recalled += y[key + i] * (column[i] *= std::exp(rates[c / size] * step));
      const double update = delta ? (value - recalled) / (1 + std::exp(-gate[heads])) : step * value;
      for (Index i = 0; i < key; i++) result += y[i] * (column[i] += y[key + i] * update);
      wanted[r * heads * size + c] = 2 * result * std::tanh(x[r * width + c]);
    }
  }
  expect("recurrent layer", got, wanted, 1e-4);
}
