// Checks every op of every runnable instruction set against plain loops, with no Python, so that other processors can
// be checked under an emulator and this one under the sanitizers. Buffers are exactly as large as they must be.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <numeric>
#include <random>
#include <string_view>
#include <vector>

#include "ops.h"
#include "threads.h"

using namespace treadle;
using Floats = std::vector<float>;

namespace {

#include "checks/common.h"
#include "checks/products.h"
#include "checks/codes.h"
#include "checks/mixers.h"
#include "checks/channel_scan.h"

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
  SampleRow draw{1, top_p, 0, top_k, between(0, 999) / 1000.0, mask.data(), -1, 0};
  const Index token = std::upper_bound(kept.begin(), kept.end(), draw.uniform * kept.back()) - kept.begin();
  kernels.sample({logits.data(), vocabulary, &draw}, 1);
  expect("sampled token", {float(draw.token)}, {float(token)}, 0);
  expect("certainty", {draw.certainty}, {float(weights[token] / std::accumulate(weights.begin(), weights.end(), 0.0))},
         1e-4);
}

// Every code is the lowest or the highest, and inputs round to their largest, so a sum with too few bits overflows.
void check_largest_sums(const Kernels& kernels, Number number, Coding coding, bool highest, Index rows) {
  constexpr Index kInputs = kMaxGroup;
  constexpr float kPatterns[4][4] = {{1, 1, 1, 1}, {-1, -1, -1, -1}, {1, 1, 0, 0}, {0, 0, -1, -1}};  // of inputs
  constexpr float kTotals[4] = {4, -4, 2, -2};
  const bool is_rotated = number != Number::fine;
  Matrix m = describe_matrix(number, false, 1, kPanel, kInputs, coding.group, is_rotated ? Coding{} : coding);
  std::vector<uint8_t> data(m.panel_bytes, highest ? 255 : 0);
  const Floats ones(kInputs, 1);
  m.data = data.data(), m.input_scale = is_rotated ? ones.data() : nullptr;
  const double level = level_of(highest ? (1 << coding.bits) - 1 : 0, coding);
  Floats x(rows * kInputs), got(rows * kPanel), wanted = got;
  for (Index o = 0; o < kPanel; o++) {
    const Floats scales = is_rotated ? ones : fill_header(m, data.data(), o, 0);
    for (Index at = 0; is_rotated && at < m.panel_bytes; at += m.panel_bytes / (kInputs / m.group)) {
      put_float(&data[at + 2 * o], 1, Number::float16);
      if (number == Number::int4) put_float(&data[at + 2 * (kPanel + o)], 0, Number::float16);
    }
    for (Index r = 0; r < rows; r++) {
      for (Index k = 0; k < kInputs; k += 4)
        wanted[r * kPanel + o] += kTotals[r % 4] * level * scales[k / coding.group];
    }
  }
  for (Index i = 0; i < rows * kInputs; i++) {
    const float* pattern = kPatterns[i / kInputs % 4];
    if (!is_rotated) x[i] = pattern[i % 4];
    for (Index j = 0; is_rotated && j < kBlock; j++)  // the rotation is its own inverse
      x[i] += pattern[j % 4] * (__builtin_parity(i & j) ? -0.125f : 0.125f);
  }
  kernels.linear({got.data(), x.data(), m, Activation::none, 1, false}, rows);
  expect("largest sums", got, wanted, 0.01);  // where pairs are bounded, an input of 63.5 steps rounds to 64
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
    for (Number number : {Number::float32, Number::float16, Number::int8, Number::fp8, Number::fp8_e5m2}) {
      for (Index window : {0, 19}) {
        for (Index rows : {0, 1, 45}) check_attention(kernels, number, heads, 141, rows, window);
      }
      check_attention(kernels, number, heads, 1100, 2, 0);
      check_attention(kernels, number, heads, 141, 45, 0, {16, 2, 4, 1, 1});
      check_attention(kernels, number, heads, 1100, 2, 0, {144, 1, 5, 3, 2});
    }
    for (Index sequences : {0, 2}) check_encoder_attention(kernels, heads, sequences, 33);
  }
  for (Heads heads : {Heads{2, 2, 32}, Heads{3, 1, 96}}) {  // a prompt's rows, in 16-bit integers or on tiles
    for (Index window : {0, 19}) {
      for (Index rows : {10, 70, 141}) check_attention(kernels, Number::float16, heads, 301, rows, window);
    }
  }
  for (Coding coding : {Coding{Levels::integer, 4, 128, true},
                        {Levels::integer, 5, 32, true},
                        {Levels::integer, 6, 16, false},
                        {Levels::integer, 8, 32, false},
                        {Levels::integer, 8, 48, false},
                        {Levels::natural, 2, 16, true},
                        {Levels::natural, 2, 16, true, true},
                        {Levels::integer, 3, 16, false, true},
                        {Levels::natural, 4, 32, true, true},
                        {Levels::natural, 5, 32, true, true},
                        {Levels::iq4, 4, 32, false},
                        {Levels::iq4, 4, 32, false, true},
                        {Levels::fp4, 4, 16, false},
                        {Levels::nf4, 4, 64, false},
                        {Levels::bnb_fp4, 4, 16, false},
                        {Levels::fp8, 8, 64, false}}) {
    for (Number number : {Number::float32, coding.levels == Levels::fp8 ? Number::bfloat16 : Number::fine}) {
      for (Index rows : {0, 1, 4, 5, 21, 29, 32}) check_coded(kernels, number, coding, rows);
    }
  }
  for (Index rows : {0, 1, 139}) {
    for (Number number : {Number::float32, Number::float16, Number::int8, Number::fp8, Number::fp8_e5m2})
      for (bool expands : {false, true}) check_latent(kernels, number, rows, expands);
    for (bool delta : {false, true})
      check_recurrent(kernels, delta, 3, rows), check_recurrent(kernels, delta, 83, rows);
    check_channel_scan(kernels, 3, rows), check_channel_scan(kernels, 147, rows);
  }
  for (Index vocabulary : {1, 33, 3001}) {
    for (Index top_k : {0, 1, 10})
      check_sample(kernels, vocabulary, top_k, 1), check_sample(kernels, vocabulary, top_k, 0.8f);
  }
  for (Index rows : {4, 21}) {
    for (bool highest : {false, true}) {
      check_largest_sums(kernels, Number::int8, {Levels::integer, 8, kMaxGroup}, highest, rows);
      check_largest_sums(kernels, Number::int4, {Levels::integer, 4, kBlock}, highest, rows);
      for (Coding coding : {Coding{Levels::natural, 4, 32},
                            {Levels::natural, 5, 16},
                            {Levels::natural, 5, 32},
                            {Levels::integer, 5, 32},
                            {Levels::integer, 6, 16},
                            {Levels::integer, 6, 32},
                            {Levels::integer, 8, 32},
                            {Levels::iq4, 4, 32}})
        check_largest_sums(kernels, Number::fine, coding, highest, rows);
    }
  }
}

}  // namespace

// Arguments name instruction sets that must run, so that an emulator cannot pass by skipping them. With
// `--best NAME`, only the set that this processor would be given is checked, and it must be that one.
int main(int count, char** arguments) {
  const bool only_best = count == 3 && !std::strcmp(arguments[1], "--best");
  const std::vector<std::string_view> required(arguments + 1 + only_best, arguments + count);
  const Isa* best = nullptr;
  for (const Isa* isa = instruction_sets(); isa->name; isa++) best = isa->kernels ? isa : best;
  std::setvbuf(stdout, nullptr, _IOLBF, BUFSIZ);  // so that a crash shows which set it was in
  set_thread_count(5);
  size_t found = 0;
  for (const Isa* isa = instruction_sets(); isa->name; isa++) {
    if (only_best && isa < best) continue;
    std::printf("%s%s\n", isa->name, isa->kernels ? "" : ": not on this processor");
    if (!isa->kernels) continue;
    generator.seed(0);
    check_all(*isa->kernels);
    found += std::count(required.begin(), required.end(), isa->name);
  }
  std::printf("%d checks held, %d did not\n", passed, failed);
  if (found < required.size()) std::printf("an instruction set that was named did not run\n");
  return failed || found < required.size();
}
