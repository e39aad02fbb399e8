// Operations on vectors of bytes, for which the compiler's portable forms give slow code.
#pragma once

// A table of 16 bytes, repeated to fill a vector.
INLINE U32 byte_table(const uint8_t (&entries)[16]) {
  U32 table;
  UNROLL for (int i = 0; i < kLanes; i++) table[i] = read<uint32_t>(entries + i % 4 * 4);
  return table;
}

// Replaces each byte of `indices`, which is under 16, by that entry of a `byte_table`.
INLINE U32 look_up(U32 table, U32 indices) {
#if defined(TREADLE_AVX512)
  return U32(_mm512_shuffle_epi8(__m512i(table), __m512i(indices)));
#elif defined(TREADLE_AVX2)
  return U32(_mm256_shuffle_epi8(__m256i(table), __m256i(indices)));
#elif defined(__aarch64__)
  return U32(vqtbl1q_u8(uint8x16_t(table), uint8x16_t(indices)));
#elif defined(TREADLE_VSX)
  asm("vpermr %0, %1, %1, %0" : "+v"(indices) : "v"(table));
  return indices;
#elif defined(TREADLE_VXE)
  asm("vperm %0, %1, %1, %0" : "+v"(indices) : "v"(table));
  return indices;
#elif defined(TREADLE_RVV)
  const auto bytes = [](const U32& from) {
    return __riscv_vle8_v_u8m1(reinterpret_cast<const uint8_t*>(&from), sizeof(U32));
  };
  const vuint8m1_t found = __riscv_vrgather_vv_u8m1(bytes(table), bytes(indices), sizeof(U32));
  __riscv_vse8_v_u8m1(reinterpret_cast<uint8_t*>(&indices), found, sizeof(U32));
  return indices;
#else
  typedef uint8_t Bytes __attribute__((vector_size(sizeof(U32))));
  Bytes found = {};
  UNROLL for (int i = 0; i < 16; i++) found[i] = Bytes(table)[Bytes(indices)[i]];
  return U32(found);
#endif
}

// Loads a signed byte into each lane.
INLINE I32 widen(const uint8_t* from) {
#if defined(TREADLE_AVX512) && !defined(TREADLE_EMULATED)
  return I32(_mm512_maskz_cvtepi8_epi32(0xffff, read<__m128i>(from)));
#elif defined(TREADLE_AVX2) && !defined(TREADLE_EMULATED)
  return I32(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(read<int64_t>(from))));
#elif defined(TREADLE_VSX)
  I32 lanes = splat(read<int32_t>(from));
  asm("vupkhsb %0, %0\n\tvupkhsh %0, %0" : "+v"(lanes));
  return lanes;
#elif defined(TREADLE_VXE)
  I32 lanes = splat(read<int32_t>(from));
  asm("vuphb %0, %0\n\tvuphh %0, %0" : "+v"(lanes));
  return lanes;
#else
  return convert<I32>(convert<Lanes<int16_t>::Vector>(read<Lanes<int8_t>::Vector>(from)));
#endif
}
