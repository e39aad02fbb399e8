// The exponential and the activations.
#pragma once

constexpr float kInfinity = __builtin_inff();

// Within about 2 units in the last place, and exactly 0 below -87.
INLINE F32 exp(F32 x) {
  const F32 bounded = min(splat(88.0f), x);
  const F32 shifted = bounded * 1.44269504f + kRounder;
  const F32 whole = shifted - kRounder;
  const F32 r = bounded - whole * 0.693359375f + whole * 2.12194440e-4f;
  F32 series = r * (1 / 720.0f) + 1 / 120.0f;
  series = (((series * r + 1 / 24.0f) * r + 1 / 6.0f) * r + 0.5f) * r + 1.0f;
  series = series * r + 1.0f;
  return x < -87.0f ? F32{} : series * F32((U32(shifted) + 127u) << 23);
}

INLINE F32 times_sigmoid(F32 x, F32 of) { return x / (1.0f + exp(-of)); }

// Abramowitz and Stegun's 7.1.26 for the error function, within 2e-7.
INLINE F32 gelu(F32 x) {
  const F32 z = abs(x) * 0.70710678f, t = 1.0f / (1.0f + 0.3275911f * z);
  const F32 series =
      t * (0.254829592f + t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f))));
  const F32 tail = 0.5f * series * exp(-z * z);
  return x * (x < 0.0f ? tail : 1.0f - tail);
}

template <Activation kActivation>
INLINE F32 activate(F32 x) {
  switch (kActivation) {
    case Activation::silu: return times_sigmoid(x, x);
    case Activation::gelu: return gelu(x);
    case Activation::gelu_tanh: return times_sigmoid(x, x * (1.59576912f + 0.07135481f * x * x));
    case Activation::relu: return max(F32{}, x);
    case Activation::quick_gelu: return times_sigmoid(x, 1.702f * x);
    case Activation::sigmoid: return times_sigmoid(splat(1.0f), x);
    case Activation::tanh:  // near 0 the exponentials would cancel
      return abs(x) < 0.2f ? x + x * x * x * (x * x * (2 / 15.0f - x * x * (17 / 315.0f)) - 1 / 3.0f)
                           : times_sigmoid(splat(2.0f), 2.0f * x) - 1.0f;
    case Activation::clamped_silu: return activate<Activation::quick_gelu>(min(splat(7.0f), x));
    case Activation::gegelu: return activate<Activation::quick_gelu>(min(splat(20.0f), x));
    default: return x;
  }
}

// What an activated gate multiplies.
template <Activation kActivation>
INLINE F32 gated_input(F32 up) {
  constexpr float kLimit = kActivation == Activation::clamped_silu ? 7 : kActivation == Activation::gegelu ? 20 : 0;
  return kLimit > 0 ? min(splat(kLimit), max(splat(-kLimit), up)) + 1.0f : up;
}

// Calls `function.operator()<activation>()`, so that loops do not branch on it.
template <class Function>
INLINE void with_activation(Activation activation, const Function& function) {
  with_constant<int(Activation::gegelu) + 1>(
      int(activation) + 1, [&]<int kNumber>() { function.template operator()<Activation(kNumber - 1)>(); });
}
