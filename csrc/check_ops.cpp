// Checks every op of every runnable instruction set against plain loops, with no Python, so that other processors can
// be checked under an emulator and this one under the sanitizers. Buffers are exactly as large as they must be.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <numeric>
#include <random>
#include <vector>

#include "ops.h"
#include "threads.h"

using namespace treadle;
using Floats = std::vector<float>;

namespace {

std::mt19937 generator;
int passed = 0, failed = 0;

int between(int low, int high) { return low + generator() % (high - low + 1); }

// Multiples of 1/64 up to 1, which every float format holds exactly.
Floats randoms(Index count) {
  Floats values(count);
  for (float& value : values) value = between(-64, 64) / 64.0f;
  return values;
}

void expect(const char* op, const Floats& got, const Floats& wanted, double tolerance) {
  double error = 0, size = 1e-12;
  for (size_t i = 0; i < got.size(); i++) error += std::pow(got[i] - wanted[i], 2), size += std::pow(wanted[i], 2);
  if (std::sqrt(error / size) <= tolerance) return void(passed++);
  failed++;
  std::printf("  %s is off by %g over %zu values\n", op, std::sqrt(error / size), got.size());
}

void put_float(uint8_t* to, float value, Number number) {
  uint32_t bits;
  std::memcpy(&bits, &value, 4);
  const uint16_t half = value == 0 ? 0 : (bits >> 16 & 0x8000) | (((bits & 0x7fffffff) >> 13) - (112 << 10));
  const uint16_t narrow = number == Number::float16 ? half : bits >> 16;
  number == Number::float32 ? std::memcpy(to, &bits, 4) : std::memcpy(to, &narrow, 2);
}

double silu(double x) { return x / (1 + std::exp(-x)); }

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
  for (Index rows : {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 16, 35}) {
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

// Rows from `first_row` on, each attending to the keys that `sees(row, key)`.
Floats plain_attention(const Floats& qkv, Heads heads, Index first_row, const auto& sees) {
  const Index width = (heads.queries + 2 * heads.keys) * heads.size, rows = qkv.size() / width;
  Floats out;
  for (Index row = first_row; row < rows; row++) {
    for (Index head = 0; head < heads.queries; head++) {
      std::vector<double> sum(heads.size);
      double total = 0;
      for (Index key = 0; key < rows; key++) {
        if (!sees(row, key)) continue;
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

void check_attention(const Kernels& kernels, Number number, Heads heads, Index length, Index rows, Index window) {
  const Index width = (heads.queries + 2 * heads.keys) * heads.size, half = heads.size / 2, first = length - rows;
  std::vector<int32_t> positions(length), tables(length), pages(ceil_div(length, kPageTokens));
  std::iota(positions.begin(), positions.end(), 0);
  std::iota(pages.rbegin(), pages.rend(), 0);
  std::vector<uint8_t> cache(
      pages.size() * heads.keys * head_page_elements(heads.size) * (number == Number::float32 ? 4 : 2), 0xff);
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
  kernels.attention({got.data(), qkv.data() + first * width, heads, {cache.data(), number}, batch, 0.5f, window}, rows);
  const auto sees = [&](Index row, Index key) { return key <= row && (!window || key > row - window); };
  expect("attention", got, plain_attention(rotated, heads, first, sees), number == Number::float32 ? 1e-5 : 2e-3);
}

void check_encoder_attention(const Kernels& kernels, Heads heads, Index sequences, Index length) {
  const Floats qkv = randoms(sequences * length * (heads.queries + 2 * heads.keys) * heads.size);
  Floats got(sequences * length * heads.queries * heads.size);
  kernels.encoder_attention({got.data(), qkv.data(), heads, 0.5f, length}, sequences * length);
  expect("encoder attention", got,
         plain_attention(qkv, heads, 0, [&](Index a, Index b) { return a / length == b / length; }), 1e-5);
}

void check_sample(const Kernels& kernels, Index vocabulary, Index top_k, float top_p) {
  Floats logits(vocabulary);
  for (float& logit : logits) logit = between(0, 1 << 20) / 1e5f;
  std::vector<uint32_t> mask(ceil_div(vocabulary, 32));
  for (uint32_t& word : mask) word = generator() | 1;
  std::vector<double> weights(vocabulary);
  for (Index t = 0; t < vocabulary; t++) weights[t] = (mask[t / 32] >> t % 32 & 1) * std::exp(double(logits[t]));
  std::vector<double> ranked = weights, kept = weights;
  std::sort(ranked.rbegin(), ranked.rend());
  if (top_k && top_k < vocabulary) ranked.resize(top_k);
  std::vector<double> reached(ranked.size());
  std::partial_sum(ranked.begin(), ranked.end(), reached.begin());
  const double floor =
      ranked[std::lower_bound(reached.begin(), reached.end(), top_p * reached.back()) - reached.begin()];
  for (double& weight : kept) weight *= weight >= floor;
  std::partial_sum(kept.begin(), kept.end(), kept.begin());
  Draw draw{1, top_p, 0, top_k, between(0, 999) / 1000.0, mask.data(), -1, 0};
  const Index token = std::upper_bound(kept.begin(), kept.end(), draw.uniform * kept.back()) - kept.begin();
  kernels.sample({logits.data(), vocabulary, &draw}, 1);
  expect("sampled token", {float(draw.token)}, {float(token)}, 0);
  expect("certainty", {draw.certainty}, {float(weights[token] / std::accumulate(weights.begin(), weights.end(), 0.0))},
         1e-4);
}

void check_all(const Kernels& kernels) {
  for (Number number : {Number::float32, Number::bfloat16, Number::float16, Number::int8, Number::int4}) {
    for (bool gated : {false, true})
      check_linear(kernels, number, gated, 41, 3), check_linear(kernels, number, gated, 70, 500);
    for (Index rows : {0, 1, 50}) check_moe(kernels, number, rows);
  }
  for (Number number : {Number::float32, Number::bfloat16, Number::float16}) {
    for (Index rows : {0, 5}) check_rowwise(kernels, number, rows, 3), check_rowwise(kernels, number, rows, 67);
  }
  for (Heads heads : {Heads{1, 1, 6}, Heads{6, 2, 72}}) {
    for (Number number : {Number::float32, Number::float16}) {
      for (Index window : {0, 19}) {
        for (Index rows : {0, 1, 45}) check_attention(kernels, number, heads, 141, rows, window);
      }
      check_attention(kernels, number, heads, 1100, 2, 0);
    }
    for (Index sequences : {0, 2}) check_encoder_attention(kernels, heads, sequences, 33);
  }
  for (Index vocabulary : {1, 33, 3001}) {
    for (Index top_k : {0, 1, 10})
      check_sample(kernels, vocabulary, top_k, 1), check_sample(kernels, vocabulary, top_k, 0.8f);
  }
}

}  // namespace

// Arguments name instruction sets that must run, so that an emulator cannot pass by skipping them.
int main(int count, char** required) {
  set_thread_count(5);
  int found = 0;
  for (const Isa* isa = instruction_sets(); isa->name; isa++) {
    std::printf("%s%s\n", isa->name, isa->kernels ? "" : ": not on this processor");
    if (!isa->kernels) continue;
    generator.seed(0);
    check_all(*isa->kernels);
    found +=
        std::any_of(required + 1, required + count, [&](const char* name) { return !std::strcmp(name, isa->name); });
  }
  std::printf("%d checks held, %d did not\n", passed, failed);
  return failed || found < count - 1;
}
