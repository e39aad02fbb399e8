// Checks of matrix products and of the ops that treat each row alone.
#pragma once

// Random packed weights, with the values that they stand for in panel order.
struct TestMatrix {
  Matrix m;
  std::vector<uint8_t> data;
  Floats values, input_scale, bias;

  TestMatrix(Number number, bool gated, Index experts, Index outputs, Index inputs)
      : m(describe_matrix(number, gated, experts, outputs, inputs, number == Number::int8 && inputs > 192 ? 256 : 64)),
        data(experts * m.panels * m.panel_bytes),
        values(randoms(experts * m.panels * kPanel * m.padded_inputs)),
        input_scale(randoms(m.padded_inputs)),
        bias(randoms(experts * m.panels * kPanel)) {
    for (Index row = 0; row < experts * m.panels * kPanel; row++) {
      for (Index first = 0; first < m.padded_inputs; first += m.group) fill_group(row, first);
    }
    m.data = data.data(), m.input_scale = input_scale.data(), m.bias = bias.data();
  }

  bool quantized() const { return m.number == Number::int8 || m.number == Number::int4; }

  void fill_group(Index row, Index first) {
    const Index column = row % kPanel, groups = m.padded_inputs / m.group;
    uint8_t* group = &data[row / kPanel * m.panel_bytes + first / m.group * (m.panel_bytes / groups)];
    const float scale = between(1, 8) / (m.number == Number::int8 ? 512.0f : 32.0f), offset = between(-8, 8) / 64.0f;
    if (quantized()) put_float(group + 2 * column, scale, Number::float16);
    if (m.number == Number::int4) put_float(group + 2 * (kPanel + column), offset, Number::float16);
    for (Index k = 0; k < m.group; k++) {
      float& value = values[row * m.padded_inputs + first + k];
      if (m.number == Number::int8) {
        value = scale * ((group[64 + k / 4 * 128 + column * 4 + k % 4] = between(0, 255)) - 128);
      } else if (m.number == Number::int4) {
        const int code = between(0, 15);
        group[128 + k / 8 * 128 + column * 4 + k % 4] |= code << (k & 4);
        value = scale * (code - 8) + offset;
      } else if (m.number == Number::bfloat16) {
        put_float(group + k / 2 * 128 + column * 4 + k % 2 * 2, value, m.number);
      } else {
        put_float(group + (k * kPanel + column) * (m.number == Number::float32 ? 4 : 2), value, m.number);
      }
    }
  }

  Floats apply(const float* x, Index expert) const {
    Floats input(m.padded_inputs), out(m.outputs);
    for (Index k = 0; k < m.inputs; k++) {
      if (!quantized()) input[k] = x[k];
      for (Index j = 0; quantized() && j < kBlock; j++)
        input[k / kBlock * kBlock + j] += x[k] * input_scale[k] * (__builtin_parity(j & k) ? -0.125f : 0.125f);
    }
    const auto dot = [&](Index row) {
      row += expert * m.panels * kPanel;
      return std::inner_product(input.begin(), input.end(), &values[row * m.padded_inputs], double(bias[row]));
    };
    for (Index o = 0; o < m.outputs; o++)
      out[o] = m.gated ? silu(dot(o / 16 * 32 + o % 16)) * dot(o / 16 * 32 + o % 16 + 16) : dot(o);
    return out;
  }

  double tolerance() const { return quantized() ? 0.03 : m.number == Number::bfloat16 ? 0.01 : 1e-5; }
};

void check_linear(const Kernels& kernels, Number number, bool gated, Index outputs, Index inputs) {
  const TestMatrix matrix(number, gated, 1, outputs, inputs);
  for (Index rows : {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 16, 17, 32, 33, 35}) {
    Floats x = randoms(rows * inputs), got = randoms(rows * outputs), wanted = got;
    kernels.linear({got.data(), x.data(), matrix.m, gated ? Activation::silu : Activation::none, 2, true}, rows);
    for (Index r = 0; r < rows; r++) {
      const Floats y = matrix.apply(&x[r * inputs], 0);
      for (Index o = 0; o < outputs; o++) wanted[r * outputs + o] += 2 * y[o];
    }
    expect("linear", got, wanted, matrix.tolerance());
  }
}

void check_moe(const Kernels& kernels, Number number, Index rows) {
  const Index experts = 5, width = 37, top_k = 2;
  const TestMatrix router(Number::float32, false, 1, experts, width);
  const TestMatrix up(number, true, experts, 21, width), down(number, false, experts, width, 21);
  Floats x = randoms(rows * width), got(rows * width), wanted = got;
  kernels.moe({got.data(), x.data(), router.m, up.m, down.m, Activation::silu, top_k, 1}, rows);
  for (Index r = 0; r < rows; r++) {
    const Floats logits = router.apply(&x[r * width], 0);
    Index order[] = {0, 1, 2, 3, 4};
    std::stable_sort(order, order + experts, [&](Index a, Index b) { return logits[a] > logits[b]; });
    for (Index k = 0; k < top_k; k++) {
      const Floats y = down.apply(up.apply(&x[r * width], order[k]).data(), order[k]);
      for (Index c = 0; c < width; c++)
        wanted[r * width + c] += y[c] / (1 + std::exp(logits[order[1 - k]] - logits[order[k]]));
    }
  }
  expect("moe", got, wanted, up.tolerance());
}

void check_rowwise(const Kernels& kernels, Number number, Index rows, Index width) {
  const Index bytes = number == Number::float32 ? 4 : 2;
  const Floats values = randoms(3 * width), weight = randoms(width), bias = randoms(width);
  std::vector<uint8_t> table(values.size() * bytes);
  for (size_t i = 0; i < values.size(); i++) put_float(&table[i * bytes], values[i], number);
  std::vector<int32_t> ids(rows);
  for (int32_t& id : ids) id = between(0, 2);
  Floats got(rows * width), wanted = got;
  kernels.embed({got.data(), table.data(), number, ids.data(), width, 1}, rows);
  kernels.norm({got.data(), got.data(), weight.data(), bias.data(), width, 0.01f, true}, rows);
  for (Index r = 0; r < rows; r++) {
    const float* x = &values[ids[r] * width];
    const double mean = std::accumulate(x, x + width, 0.0) / width;
    const double variance = std::inner_product(x, x + width, x, 0.0) / width - mean * mean;
    for (Index c = 0; c < width; c++)
      wanted[r * width + c] = (x[c] - mean) / std::sqrt(variance + 0.01) * weight[c] + bias[c];
  }
  expect("embed and norm", got, wanted, 1e-5);
}
