// Loads and stores of float vectors from and to each stored type.
#pragma once

INLINE F32 load(const float* from) { return read<F32>(from); }
INLINE void store(float* to, F32 value) { write(to, value); }

INLINE F32 load(const Bfloat* from) { return F32(convert<U32>(read<U16>(from)) << 16); }
INLINE void store(Bfloat* to, F32 value) {
  const U32 bits = U32(value);
  write(to, convert<U16>((bits + 0x7fffu + (bits >> 16 & 1u)) >> 16));
}

// Loads 16 bits into the low half of each lane. On POWER and s390x, GCC would do it a lane at a time.
INLINE U32 widen_bits(const Half* from) {
#if defined(TREADLE_VSX) || defined(TREADLE_VXE)
  typedef uint64_t Twice __attribute__((vector_size(sizeof(U32))));
  U32 bits = U32(read<uint64_t>(from) + Twice{});
#if defined(TREADLE_VSX)
  asm("vupkhsh %0, %0" : "+v"(bits));
#else
  asm("vuphh %0, %0" : "+v"(bits));
#endif
  return bits;
#else
  return convert<U32>(read<U16>(from));
#endif
}

INLINE F32 load(const Half* from) {
#if defined(TREADLE_AVX512) && !defined(TREADLE_EMULATED)
  return F32(_mm512_maskz_cvtph_ps(0xffff, read<__m256i>(from)));
#elif defined(TREADLE_AVX2) && !defined(TREADLE_EMULATED)
  return F32(_mm256_cvtph_ps(read<__m128i>(from)));
#elif defined(__aarch64__)
  return F32(vcvt_f32_f16(read<float16x4_t>(from)));
#elif defined(TREADLE_VSX)
  F32 value;
  asm("xvcvhpsp %x0, %x1" : "=wa"(value) : "wa"(widen_bits(from)));
  return value;
#else
  const U32 bits = widen_bits(from);
  return F32(U32(F32((bits & 0x7fffu) << 13) * 0x1p112f) | (bits & 0x8000u) << 16);
#endif
}

// Saturates: a model trained in bfloat16 may exceed float16's range.
INLINE void store(Half* to, F32 value) {
  value = min(splat(65504.0f), max(splat(-65504.0f), value));
#if defined(TREADLE_AVX512) && !defined(TREADLE_EMULATED)
  write(to, _mm512_maskz_cvtps_ph(0xffff, __m512(value), _MM_FROUND_TO_NEAREST_INT));
#elif defined(TREADLE_AVX2) && !defined(TREADLE_EMULATED)
  write(to, _mm256_cvtps_ph(__m256(value), _MM_FROUND_TO_NEAREST_INT));
#elif defined(__aarch64__)
  write(to, vcvt_f16_f32(float32x4_t(value)));
#else
  const U32 bits = U32(abs(value) * 0x1p-112f);
  write(to, convert<U16>((bits + 0xfffu + (bits >> 13 & 1u)) >> 13 | (U32(value) >> 16 & 0x8000u)));
#endif
}

// Avoids subnormal intermediates, which cost some processors a hundred cycles each.
INLINE F32 from_fp8(U32 codes) {
  const U32 size = codes & 0x7fu;
  const F32 value = size < 8u ? convert<F32>(I32(size)) * 0x1p-9f : F32((size << 20) + (120u << 23));
  return F32(U32(value) | (codes & 0x80u) << 24);
}

INLINE F32 load(const Fp8* from) { return from_fp8(convert<U32>(read<Lanes<uint8_t>::Vector>(from))); }
INLINE void store(Fp8* to, F32 value) {
  const F32 size = min(splat(448.0f), abs(value));
  const U32 bits = U32(size) - (120u << 23);
  const U32 codes = size < 0x1p-6f ? U32(nearest(size * 0x1p9f)) : (bits + 0x7ffffu + (bits >> 20 & 1u)) >> 20;
  write(to, convert<Lanes<uint8_t>::Vector>(codes | (U32(value) >> 24 & 0x80u)));
}

// E5M2 is the upper byte of a float16.
INLINE F32 load(const Fp8E5m2* from) {
  Half halves[kLanes];
  write(halves, convert<U16>(read<Lanes<uint8_t>::Vector>(from)) << 8);
  return load(halves);
}
INLINE void store(Fp8E5m2* to, F32 value) {
  const F32 size = min(splat(57344.0f), abs(value));
  const U32 bits = U32(size) - (112u << 23);
  const U32 codes = size < 0x1p-14f ? U32(nearest(size * 0x1p16f)) : (bits + 0xfffffu + (bits >> 21 & 1u)) >> 21;
  write(to, convert<Lanes<uint8_t>::Vector>(codes | (U32(value) >> 24 & 0x80u)));
}

INLINE F32 load(const int8_t* from) {
  return convert<F32>(convert<I32>(convert<Lanes<int16_t>::Vector>(read<Lanes<int8_t>::Vector>(from))));
}
INLINE void store(int8_t* to, F32 value) { write(to, convert<Lanes<int8_t>::Vector>(nearest(value))); }

// Out of line, so that the loops that rarely need them keep their registers.
template <class T>
[[gnu::noinline, gnu::cold]] F32 load_partial(const T* from, Index count) {
  T padded[kLanes] = {};
  if (count > 0) std::memcpy(padded, from, count * sizeof(T));
  return load(padded);
}

[[gnu::noinline, gnu::cold]] void store_partial(float* to, F32 value, Index count) {
  if (count > 0) std::memcpy(to, &value, count * sizeof(float));
}

// These two touch only the first `count` elements, which may be none or more than a vector.
template <class T>
INLINE F32 load(const T* from, Index count) {
  if (count >= kLanes) [[likely]]
    return load(from);
  return load_partial(from, count);
}

INLINE void store(float* to, F32 value, Index count) {
  if (count >= kLanes) [[likely]]
    store(to, value);
  else store_partial(to, value, count);
}

// Calls `function(T{})` with the stored type of a float format.
template <class Function>
INLINE void with_float_type(Number number, const Function& function) {
  if (number == Number::float32) function(float{});
  else if (number == Number::float16) function(Half{});
  else function(Bfloat{});
}

template <class Function>
INLINE void with_cache_type(Number number, const Function& function) {
  if (number == Number::float32) function(float{});
  else if (number == Number::float16) function(Half{});
  else if (number == Number::int8) function(int8_t{});
  else if (number == Number::fp8) function(Fp8{});
  else function(Fp8E5m2{});
}
