// The compiler's portable vectors at this instruction set's width. Arithmetic on them is written with operators.
#pragma once

#if defined(TREADLE_AVX512)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(TREADLE_AVX2)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(TREADLE_RVV256)
constexpr int kLanes = 8, kRegisters = 32;
#elif defined(__x86_64__)
constexpr int kLanes = 4, kRegisters = 16;
#else
constexpr int kLanes = 4, kRegisters = 32;
#endif

#define INLINE [[gnu::always_inline]] inline
#define UNROLL _Pragma("GCC unroll 16")

template <class T>
struct Lanes {
  typedef T Vector __attribute__((vector_size(kLanes * sizeof(T))));
};
using F32 = Lanes<float>::Vector;
using I32 = Lanes<int32_t>::Vector;
using U32 = Lanes<uint32_t>::Vector;
using U16 = Lanes<uint16_t>::Vector;

struct Half {
  uint16_t bits;
};
struct Bfloat {
  uint16_t bits;
};
struct Fp8 {
  uint8_t bits;
};
struct Fp8E5m2 {
  uint8_t bits;
};

template <class T>
INLINE T read(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
INLINE void write(void* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

template <class To, class From>
INLINE To convert(From from) {
  return __builtin_convertvector(from, To);
}

INLINE F32 splat(float value) { return value - F32{}; }
INLINE I32 splat(int32_t value) { return value + I32{}; }
INLINE F32 max(F32 a, F32 b) { return a > b ? a : b; }  // b, if either is not a number
INLINE F32 min(F32 a, F32 b) { return a < b ? a : b; }
INLINE F32 abs(F32 a) { return F32(U32(a) & 0x7fffffffu); }

INLINE I32 lane_numbers() {
  static constexpr int32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return read<I32>(numbers);
}

// Lane i of the result is lane order[i] of `value`. The order is always known at compile time.
template <class Vector>
INLINE Vector permute(Vector value, I32 order) {
#if defined(__clang__)
  Vector result;
  UNROLL for (int i = 0; i < kLanes; i++) result[i] = value[order[i]];
  return result;
#else
  return __builtin_shuffle(value, order);
#endif
}

template <int kDistance = kLanes / 2, class Vector, class Combine>
INLINE auto reduce(Vector value, Combine combine) {
  value = combine(value, permute(value, lane_numbers() ^ kDistance));
  if constexpr (kDistance == 1) return +value[0];
  else return reduce<kDistance / 2>(value, combine);
}

template <class Vector>
INLINE auto sum_of(Vector value) {
  return reduce(value, [](Vector a, Vector b) { return a + b; });
}

INLINE float max_of(F32 value) {
  return reduce(value, [](F32 a, F32 b) { return max(a, b); });
}

// Adding this rounds a small float to the nearest integer, which is left in the low bits.
constexpr float kRounder = 12582912.0f;
INLINE I32 nearest(F32 value) { return I32(U32(value + kRounder) - U32(splat(kRounder))); }

#if defined(TREADLE_VXE)
// Before z15 there is no vector instruction for this. Each half of a lane is small enough to be added to `kRounder`.
template <>
INLINE F32 convert<F32>(I32 from) {
  const auto exactly = [](I32 small) { return F32(small + I32(splat(kRounder))) - kRounder; };
  return exactly(from >> 16) * 65536.0f + exactly(from & 0xffff);
}
#endif

// Calls `function.operator()<count>()`, for a count from 1 to kMaximum.
template <int kMaximum, class Function>
INLINE void with_constant(Index count, const Function& function) {
  if (count == kMaximum) function.template operator()<kMaximum>();
  else if constexpr (kMaximum > 1) with_constant<kMaximum - 1>(count, function);
}
