// Sampling without sorting the vocabulary. Top-k, top-p and min-p each give a threshold on the logit, and chunks of
// tokens whose maximum is under it are skipped.
#pragma once

class Sampler {
 public:
  Sampler(float* logits, Index vocabulary, const uint32_t* mask)
      : logits_(logits), vocabulary_(vocabulary), chunks_(ceil_div(vocabulary, kChunk)) {
    chunk_max_ = scratch_.take<float>(chunks_);
    F32 invalid = {};
    for (Index s = 0; s < chunks_; s++) {
      F32 maxima = splat(-kInfinity);
      for (Index t = s * kChunk; t < end_of(s); t += kLanes) {
        F32 value = at(t);
        if (mask) {
          value = (splat(int32_t(mask[t / 32] >> t % 32)) >> lane_numbers() & 1) != 0 ? value : splat(-kInfinity);
          store(logits_ + t, value, vocabulary_ - t);
        }
        invalid = value < kInfinity ? invalid : splat(1.0f);
        maxima = max(maxima, value);
      }
      max_logit_ = std::max(max_logit_, chunk_max_[s] = max_of(maxima));
    }
    usable_ = max_logit_ > -kInfinity && max_of(invalid) == 0;
  }

  void run(SampleRow& params) {
    params.token = -1, params.certainty = 0;
    if (!usable_) return;
    params.token = params.temperature == 0 ? argmax() : pick(threshold_for(params), params);
    if (params.mask)
      params.certainty = __builtin_expf(logits_[params.token] - max_logit_) / total_weight(max_logit_ - 24, 1);
  }

 private:
  static constexpr Index kChunk = 128;
  static constexpr float kLowest = -__FLT_MAX__;  // a threshold that keeps all but banned tokens
  static constexpr auto descending = [](float a, float b) { return a > b; };

  Index end_of(Index chunk) const { return std::min(vocabulary_, (chunk + 1) * kChunk); }

  F32 at(Index token) const {
    if (token + kLanes <= vocabulary_) [[likely]]
      return load(logits_ + token);
    return lane_numbers() < int32_t(vocabulary_ - token) ? load(logits_ + token, vocabulary_ - token)
                                                         : splat(-kInfinity);
  }

  F32 weights(F32 logits, float threshold, float temperature) const {
    return logits >= threshold ? exp((logits - max_logit_) / temperature) : F32{};
  }

  float chunk_weight(Index s, float threshold, float temperature) const {
    if (chunk_max_[s] < threshold) return 0;
    F32 sum = {};
    for (Index t = s * kChunk; t < end_of(s); t += kLanes) sum += weights(at(t), threshold, temperature);
    return sum_of(sum);
  }

  double total_weight(float threshold, float temperature) const {
    double total = 0;
    for (Index s = 0; s < chunks_; s++) total += chunk_weight(s, threshold, temperature);
    return total;
  }

  int32_t argmax() const {
    Index token = 0;
    while (chunk_max_[token / kChunk] != max_logit_) token += kChunk;
    while (logits_[token] != max_logit_) token++;
    return token;
  }

  Index collect(float threshold, float* found) const {
    Index count = 0;
    for (Index s = 0; s < chunks_; s++) {
      if (chunk_max_[s] < threshold) continue;
      for (Index t = s * kChunk; t < end_of(s); t++) count += (found[count] = logits_[t]) >= threshold;
    }
    return count;
  }

  float threshold_for(const SampleRow& params) {
    float threshold = kLowest, *found = scratch_.take<float>(vocabulary_);
    const auto raise_to_kth = [&](Index count) {
      if (count < params.top_k) return;
      std::nth_element(found, found + params.top_k - 1, found + count, descending);
      threshold = std::max(threshold, found[params.top_k - 1]);
    };
    if (params.top_k > 0) {
      std::memcpy(found, chunk_max_, chunks_ * sizeof(float));
      raise_to_kth(chunks_);
      raise_to_kth(collect(threshold, found));
    }
    if (params.top_p < 1) {
      const double total = total_weight(threshold, params.temperature);
      // Tokens under this weight sum to less than 1 - top_p, so they need not be sorted.
      const float negligible = (1 - params.top_p) * total / vocabulary_;
      const Index count = collect(
          std::max(threshold, max_logit_ + params.temperature * std::min(0.0f, __builtin_logf(negligible))), found);
      std::sort(found, found + count, descending);
      double kept = 0;
      for (Index i = 0; i < count && (i == 0 || kept < params.top_p * total); i++)
        kept += __builtin_expf(((threshold = found[i]) - max_logit_) / params.temperature);
    }
    if (params.min_p > 0)
      threshold = std::max(threshold, max_logit_ + params.temperature * __builtin_logf(params.min_p));
    return threshold;
  }

  int32_t pick(float threshold, const SampleRow& params) {
    double* cumulative = scratch_.take<double>(chunks_);
    double total = 0;
    for (Index s = 0; s < chunks_; s++) cumulative[s] = total += chunk_weight(s, threshold, params.temperature);
    Index s = 0;
    while (cumulative[s] <= params.uniform * total && cumulative[s] < total) s++;
    double left = params.uniform * total - (s ? cumulative[s - 1] : 0);
    int32_t token = -1;
    for (Index t = s * kChunk; t < end_of(s); t += kLanes) {
      const F32 weight = weights(at(t), threshold, params.temperature);
      for (int lane = 0; lane < kLanes; lane++) {
        if (weight[lane] > 0) token = t + lane;
        if ((left -= weight[lane]) < 0) return token;
      }
    }
    return token;  // rounding left a remainder
  }

  Scratch scratch_;
  float *logits_, *chunk_max_, max_logit_ = -kInfinity;
  Index vocabulary_, chunks_;
  bool usable_;
};

void sample(const Sample& op, Index rows) {
  parallel_for(rows, [&](Index row) {
    Sampler(op.logits + row * op.vocabulary, op.vocabulary, op.draws[row].mask).run(op.draws[row]);
  });
}
