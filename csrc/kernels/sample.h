// Sampling without sorting the vocabulary. Every filter is a floor on the logit, and the largest logit of each
// stretch of tokens says which stretches can matter.
#pragma once

class Sampler {
 public:
  Sampler(float* logits, Index vocabulary, const uint32_t* mask)
      : logits_(logits), vocabulary_(vocabulary), stretches_(ceil_div(vocabulary, kStretch)) {
    peaks_ = scratch_.take<float>(stretches_);
    F32 invalid = {};
    for (Index s = 0; s < stretches_; s++) {
      F32 peak = splat(-kInfinity);
      for (Index t = s * kStretch; t < end_of(s); t += kLanes) {
        F32 value = at(t);
        if (mask) {
          value = (splat(int32_t(mask[t / 32] >> t % 32)) >> lane_numbers() & 1) != 0 ? value : splat(-kInfinity);
          store(logits_ + t, value, vocabulary_ - t);
        }
        invalid = value < kInfinity ? invalid : splat(1.0f);
        peak = max(peak, value);
      }
      largest_ = std::max(largest_, peaks_[s] = max_of(peak));
    }
    usable_ = largest_ > -kInfinity && max_of(invalid) == 0;
  }

  void draw(Draw& draw) {
    draw.token = -1, draw.certainty = 0;
    if (!usable_) return;
    draw.token = draw.temperature == 0 ? first_largest() : pick(floor_for(draw), draw);
    if (draw.mask) draw.certainty = __builtin_expf(logits_[draw.token] - largest_) / total_weight(largest_ - 24, 1);
  }

 private:
  static constexpr Index kStretch = 128;
  static constexpr float kLowest = -__FLT_MAX__;  // a floor that keeps all but banned tokens
  static constexpr auto descending = [](float a, float b) { return a > b; };

  Index end_of(Index stretch) const { return std::min(vocabulary_, (stretch + 1) * kStretch); }

  F32 at(Index token) const {
    if (token + kLanes <= vocabulary_) [[likely]]
      return load(logits_ + token);
    return lane_numbers() < int32_t(vocabulary_ - token) ? load(logits_ + token, vocabulary_ - token)
                                                         : splat(-kInfinity);
  }

  F32 weights(F32 logits, float floor, float temperature) const {
    return logits >= floor ? exp((logits - largest_) / temperature) : F32{};
  }

  float stretch_weight(Index s, float floor, float temperature) const {
    if (peaks_[s] < floor) return 0;
    F32 sum = {};
    for (Index t = s * kStretch; t < end_of(s); t += kLanes) sum += weights(at(t), floor, temperature);
    return sum_of(sum);
  }

  double total_weight(float floor, float temperature) const {
    double total = 0;
    for (Index s = 0; s < stretches_; s++) total += stretch_weight(s, floor, temperature);
    return total;
  }

  int32_t first_largest() const {
    Index token = 0;
    while (peaks_[token / kStretch] != largest_) token += kStretch;
    while (logits_[token] != largest_) token++;
    return token;
  }

  Index collect(float floor, float* found) const {
    Index count = 0;
    for (Index s = 0; s < stretches_; s++) {
      if (peaks_[s] < floor) continue;
      for (Index t = s * kStretch; t < end_of(s); t++) count += (found[count] = logits_[t]) >= floor;
    }
    return count;
  }

  float floor_for(const Draw& draw) {
    float floor = kLowest, *found = scratch_.take<float>(vocabulary_);
    const auto raise_to_kth = [&](Index count) {
      if (count < draw.top_k) return;
      std::nth_element(found, found + draw.top_k - 1, found + count, descending);
      floor = std::max(floor, found[draw.top_k - 1]);
    };
    if (draw.top_k > 0) {
      std::memcpy(found, peaks_, stretches_ * sizeof(float));
      raise_to_kth(stretches_);
      raise_to_kth(collect(floor, found));
    }
    if (draw.top_p < 1) {
      const double total = total_weight(floor, draw.temperature);
      // Tokens under this weight cannot together make up the share that is cut.
      const float negligible = (1 - draw.top_p) * total / vocabulary_;
      const Index count =
          collect(std::max(floor, largest_ + draw.temperature * std::min(0.0f, __builtin_logf(negligible))), found);
      std::sort(found, found + count, descending);
      double kept = 0;
      for (Index i = 0; i < count && (i == 0 || kept < draw.top_p * total); i++)
        kept += __builtin_expf(((floor = found[i]) - largest_) / draw.temperature);
    }
    if (draw.min_p > 0) floor = std::max(floor, largest_ + draw.temperature * __builtin_logf(draw.min_p));
    return floor;
  }

  int32_t pick(float floor, const Draw& draw) {
    double* reached = scratch_.take<double>(stretches_);
    double total = 0;
    for (Index s = 0; s < stretches_; s++) reached[s] = total += stretch_weight(s, floor, draw.temperature);
    Index s = 0;
    while (reached[s] <= draw.uniform * total && reached[s] < total) s++;
    double left = draw.uniform * total - (s ? reached[s - 1] : 0);
    int32_t token = -1;
    for (Index t = s * kStretch; t < end_of(s); t += kLanes) {
      const F32 weight = weights(at(t), floor, draw.temperature);
      for (int lane = 0; lane < kLanes; lane++) {
        if (weight[lane] > 0) token = t + lane;
        if ((left -= weight[lane]) < 0) return token;
      }
    }
    return token;  // rounding left a remainder
  }

  Scratch scratch_;
  float *logits_, *peaks_, largest_ = -kInfinity;
  Index vocabulary_, stretches_;
  bool usable_;
};

void sample(const Sample& op, Index rows) {
  parallel_for(rows, [&](Index row) {
    Sampler(op.logits + row * op.vocabulary, op.vocabulary, op.draws[row].mask).draw(op.draws[row]);
  });
}
