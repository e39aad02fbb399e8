// Dot products of a vector of weights with one row's inputs: the only code that differs much between instruction sets.
//
// Each lane of weights belongs to one output. A `Dot` has:
//   Input, Sum, Weights    the types of a prepared input, an accumulator and unpacked weights
//   kInputs                how many inputs a lane's weights cover
//   unpack(bytes)          unpacks a vector of stored weights, once for all the rows of a tile
//   add(sum, weights, x)   sum + weights . x[0 : kInputs]
// Integer ones, whose stored weights are unsigned, also have:
//   put(x, values)         stores quantized inputs
//   start(sums, zero)      the accumulator's initial value, which cancels the weights' zero point; `sums` adds up to
//                          the group's inputs, with input i in lane i % kLanes
//   total(sum)             the accumulator as floats
//   kBoundsPairs           if present, inputs 2i and 2i + 1 must add up to at most 128 in magnitude
#pragma once

constexpr bool kLittleEndian = __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__;

INLINE I32 broadcast_word(const void* from) { return splat(read<int32_t>(from)); }

// `start` for a lane of two 16-bit sums: one over the first two of every four inputs, and one over the others.
INLINE int32_t start_in_halves(I32 sums, int zero) {
  const I32 is_high = (lane_numbers() & 2) != (kLittleEndian ? 0 : 2);
  const uint16_t low = -zero * sum_of(sums & ~is_high), high = -zero * sum_of(sums & is_high);
  return uint32_t(high) << 16 | low;
}

struct ByteInputs {
  using Input = int8_t;
  INLINE static void put(Input* x, I32 values) {
#if defined(TREADLE_AVX512) && !defined(TREADLE_EMULATED)  // GCC would narrow them a lane at a time
    write(x, _mm512_maskz_cvtepi32_epi8(0xffff, __m512i(values)));
#elif defined(TREADLE_AVX2) && !defined(TREADLE_EMULATED)
    const __m128i words =
        _mm_packs_epi32(_mm256_castsi256_si128(__m256i(values)), _mm256_extracti128_si256(__m256i(values), 1));
    write(x, _mm_cvtsi128_si64(_mm_packs_epi16(words, words)));
#else
    write(x, convert<Lanes<int8_t>::Vector>(values));
#endif
  }
};

#if (defined(TREADLE_AVX512) && !defined(TREADLE_AVX512_BW)) || defined(TREADLE_AVX_VNNI)

struct ByteDot : ByteInputs {
  using Sum = I32;
  using Weights = U32;
  static constexpr int kInputs = 4;
  INLINE static Weights unpack(U32 bytes) { return bytes; }
  INLINE static int32_t start(I32 sums, int zero) { return -zero * sum_of(sums); }
  INLINE static F32 total(Sum sum) { return convert<F32>(sum); }
  INLINE static Sum add(Sum sum, Weights weights, const Input* x) {
    // Assembly, because GCC copies every accumulator around the intrinsic.
#if defined(TREADLE_EMULATED) && defined(TREADLE_AVX_VNNI)
    sum = Sum(_mm256_dpbusd_epi32(__m256i(sum), __m256i(weights), __m256i(broadcast_word(x))));
#elif defined(TREADLE_EMULATED)
    sum = Sum(_mm512_dpbusd_epi32(__m512i(sum), __m512i(weights), __m512i(broadcast_word(x))));
#elif defined(TREADLE_AVX512)
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(broadcast_word(x)));
#else
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(weights), "x"(broadcast_word(x)));
#endif
    return sum;
  }
};

#elif defined(TREADLE_AVX2) || defined(TREADLE_AVX512)

// Keeps the compiler from regrouping a chain of integer sums into a tree, which needs more registers than there are.
INLINE I32 in_order(I32 sum) {
  asm("" : "+v"(sum));
  return sum;
}

// The products of unsigned and signed bytes, added in pairs to make words; and words added in pairs.
#if defined(TREADLE_AVX512)
INLINE I32 byte_products(U32 a, I32 b) { return I32(_mm512_maddubs_epi16(__m512i(a), __m512i(b))); }
INLINE I32 word_pairs(I32 words) { return I32(_mm512_madd_epi16(__m512i(words), _mm512_set1_epi16(1))); }
#else
INLINE I32 byte_products(U32 a, I32 b) { return I32(_mm256_maddubs_epi16(__m256i(a), __m256i(b))); }
INLINE I32 word_pairs(I32 words) { return I32(_mm256_madd_epi16(__m256i(words), _mm256_set1_epi16(1))); }
#endif

// The byte multiply saturates on full-range bytes. So inputs are scaled so that no two neighbours add up past 128,
// since 255 * 128 fits a word. That makes their steps about 1.3 times as coarse, and at worst twice.
#define TREADLE_HAS_NARROW_DOTS
struct PairDot : ByteInputs {
  using Sum = I32;
  using Weights = U32;
  static constexpr int kInputs = 4;
  static constexpr bool kBoundsPairs = true;
  INLINE static Weights unpack(U32 bytes) { return bytes; }
  INLINE static int32_t start(I32 sums, int zero) { return -zero * sum_of(sums); }
  INLINE static F32 total(Sum sum) { return convert<F32>(sum); }
  INLINE static Sum add(Sum sum, Weights weights, const Input* x) {
    return in_order(sum + word_pairs(byte_products(weights, broadcast_word(x))));
  }
};

// For weights of few bits, sums stay in 16 bits. Partial sums may wrap, but int4's group ends within 32 * 8 * 127.
struct SmallByteDot : ByteInputs {
  using Sum = I32;
  using Weights = U32;
  static constexpr int kInputs = 4;
  INLINE static Weights unpack(U32 bytes) { return bytes; }
  INLINE static int32_t start(I32 sums, int zero) { return start_in_halves(sums, zero); }
  INLINE static F32 total(Sum sum) { return convert<F32>(word_pairs(sum)); }
  INLINE static Sum add(Sum sum, Weights weights, const Input* x) {
    typedef uint16_t Words __attribute__((vector_size(sizeof(Sum))));
    return in_order(Sum(Words(sum) + Words(byte_products(weights, broadcast_word(x)))));
  }
};

#elif defined(TREADLE_NEON)

// The instruction takes two signed operands, so 128 is subtracted from the weights.
struct ByteDot : ByteInputs {
  using Sum = I32;
  using Weights = U32;
  static constexpr int kInputs = 4;
  INLINE static Weights unpack(U32 bytes) { return bytes ^ 0x80808080u; }
  INLINE static int32_t start(I32 sums, int zero) { return (128 - zero) * sum_of(sums); }
  INLINE static F32 total(Sum sum) { return convert<F32>(sum); }
  INLINE static Sum add(Sum sum, Weights weights, const Input* x) {
    return Sum(vdotq_s32(int32x4_t(sum), int8x16_t(weights), int8x16_t(broadcast_word(x))));
  }
};

#elif defined(TREADLE_VSX)

struct ByteDot : ByteInputs {
  using Sum = I32;
  using Weights = U32;
  static constexpr int kInputs = 4;
  INLINE static Weights unpack(U32 bytes) { return bytes; }
  INLINE static int32_t start(I32 sums, int zero) { return -zero * sum_of(sums); }
  INLINE static F32 total(Sum sum) { return convert<F32>(sum); }
  INLINE static Sum add(Sum sum, Weights weights, const Input* x) {
    asm("vmsummbm %0, %1, %2, %0" : "+v"(sum) : "v"(broadcast_word(x)), "v"(weights));
    return sum;
  }
};

#elif defined(TREADLE_VXE)

// Adds to each 16-bit half of a lane the products of its two signed bytes.
INLINE I32 add_byte_products(I32 halves, U32 a, I32 b) {
  asm("vmaeb %0, %1, %2, %3" : "=v"(halves) : "v"(a), "v"(b), "v"(halves));
  asm("vmaob %0, %1, %2, %0" : "+v"(halves) : "v"(a), "v"(b));
  return halves;
}

// Adds to each lane its two signed halves.
INLINE I32 add_halves(I32 sum, I32 halves) {
  const I32 ones = splat(0x00010001);
  asm("vmaeh %0, %1, %2, %0" : "+v"(sum) : "v"(halves), "v"(ones));
  asm("vmaoh %0, %1, %2, %0" : "+v"(sum) : "v"(halves), "v"(ones));
  return sum;
}

// Both operands are signed, so 128 is subtracted from the weights. Two products then fit in 16 bits: 2 * 128 * 127.
#define TREADLE_HAS_NARROW_DOTS
struct PairDot : ByteInputs {
  using Sum = I32;
  using Weights = U32;
  static constexpr int kInputs = 4;
  INLINE static Weights unpack(U32 bytes) { return bytes ^ 0x80808080u; }
  INLINE static int32_t start(I32 sums, int zero) { return (128 - zero) * sum_of(sums); }
  INLINE static F32 total(Sum sum) { return convert<F32>(sum); }
  INLINE static Sum add(Sum sum, Weights weights, const Input* x) {
    return add_halves(sum, add_byte_products(I32{}, weights, broadcast_word(x)));
  }
};

// For weights of few bits, sums stay in 16 bits, as on x86.
struct SmallByteDot : ByteInputs {
  using Sum = I32;
  using Weights = U32;
  static constexpr int kInputs = 4;
  INLINE static Weights unpack(U32 bytes) { return bytes; }
  INLINE static int32_t start(I32 sums, int zero) { return start_in_halves(sums, zero); }
  INLINE static F32 total(Sum sum) { return convert<F32>(add_halves(I32{}, sum)); }
  INLINE static Sum add(Sum sum, Weights weights, const Input* x) {
    return add_byte_products(sum, weights, broadcast_word(x));
  }
};

#elif defined(TREADLE_RVV)

// There is no instruction for a dot product, so each of a lane's four weights gets a vector, to be multiplied by one
// input. These are portable vectors because the intrinsics' types have no size, and cannot be kept in arrays.
#define TREADLE_HAS_NARROW_DOTS
struct PairDot : ByteInputs {
  using Sum = I32;
  struct Weights {
    I32 parts[4];
  };
  static constexpr int kInputs = 4;
  INLINE static Weights unpack(U32 bytes) {
    Weights weights;
    UNROLL for (int i = 0; i < 4; i++) weights.parts[i] = I32(bytes >> 8 * i & 255u);
    return weights;
  }
  INLINE static int32_t start(I32 sums, int zero) { return -zero * sum_of(sums); }
  INLINE static F32 total(Sum sum) { return convert<F32>(sum); }
  INLINE static Sum add(Sum sum, const Weights& weights, const Input* x) {
    UNROLL for (int i = 0; i < 4; i++) sum += weights.parts[i] * int32_t(x[i]);
    return sum;
  }
};

// For weights of few bits, sums stay in 16 bits, as on x86, which halves the instructions. Four inputs are stored in
// the order 0, 2, 1, 3, to match the even and the odd bytes of a lane.
struct SmallByteDot {
  using Input = int16_t;
  using Sum = I32;
  typedef uint16_t Words __attribute__((vector_size(sizeof(Sum))));
  struct Weights {
    Words even, odd;
  };
  static constexpr int kInputs = 4;
  INLINE static void put(Input* x, I32 values) {
    const I32 lanes = lane_numbers(), order = (lanes & ~3) | (lanes & 1) << 1 | (lanes & 2) >> 1;
    write(x, convert<U16>(permute(values, order)));
  }
  INLINE static Weights unpack(U32 bytes) { return {Words(bytes) & 255, Words(bytes) >> 8}; }
  INLINE static int32_t start(I32 sums, int zero) { return start_in_halves(sums, zero); }
  INLINE static F32 total(Sum sum) { return convert<F32>((I32(U32(sum) << 16) >> 16) + (sum >> 16)); }
  INLINE static Sum add(Sum sum, const Weights& weights, const Input* x) {
    x = static_cast<const Input*>(__builtin_assume_aligned(x, 4));  // or each word would be read in parts
    return Sum(Words(sum) + weights.even * Words(broadcast_word(x)) + weights.odd * Words(broadcast_word(x + 2)));
  }
};

#else

// Floats hold a group's sum exactly, and every target multiplies them well.
struct ByteDot {
  using Input = float;
  using Sum = F32;
  struct Weights {
    F32 parts[4];
  };
  static constexpr int kInputs = 4;
  INLINE static void put(Input* x, I32 values) { store(x, convert<F32>(values)); }
  INLINE static Weights unpack(U32 bytes) {
    Weights weights;
    UNROLL for (int i = 0; i < 4; i++) weights.parts[i] =
        convert<F32>(I32(bytes >> 8 * (kLittleEndian ? i : 3 - i) & 255u));
    return weights;
  }
  INLINE static int32_t start(I32 sums, int zero) { return std::bit_cast<int32_t>(float(-zero * sum_of(sums))); }
  INLINE static F32 total(Sum sum) { return sum; }
  INLINE static Sum add(Sum sum, const Weights& weights, const Input* x) {
    UNROLL for (int i = 0; i < 4; i++) sum += weights.parts[i] * x[i];
    return sum;
  }
};

#endif

#if !defined(TREADLE_HAS_NARROW_DOTS)
using PairDot = ByteDot;
using SmallByteDot = ByteDot;
#endif

#if (defined(TREADLE_AVX2) || defined(TREADLE_AVX512)) && !defined(TREADLE_EMULATED)
// For small groups. A sum starts from the bits of `kRounder`, so it is already a float, and needs no conversion.
struct FineDot : PairDot {
  static constexpr bool kSumsAreFloats = true;
  INLINE static int32_t start(I32 sums, int zero) {
    return PairDot::start(sums, zero) + std::bit_cast<int32_t>(kRounder);
  }
  INLINE static F32 total(Sum sum) { return F32(sum) - kRounder; }
  // `total(sum) * scale` in one instruction. The result is the same if the scale's last two bits are zero.
  INLINE static F32 scaled(Sum sum, F32 scale) {
    F32 result = F32(sum);
    asm("vfmadd213ps %2, %1, %0" : "+v"(result) : "v"(scale), "v"(scale * -kRounder));
    return result;
  }
};
#else
using FineDot = PairDot;
#endif

#if defined(TREADLE_HAS_NARROW_DOTS)
using SmallFineDot = SmallByteDot;
#else
using SmallFineDot = FineDot;
#endif

// A byte's low half goes with the first four inputs and its high half with the next four.
struct NibbleDot : SmallByteDot {
  struct Weights {
    SmallByteDot::Weights low, high;
  };
  static constexpr int kInputs = 8;
  INLINE static Weights unpack(U32 bytes) {
    return {SmallByteDot::unpack(bytes & 0x0f0f0f0fu), SmallByteDot::unpack(bytes >> 4 & 0x0f0f0f0fu)};
  }
  INLINE static Sum add(Sum sum, const Weights& weights, const Input* x) {
    return SmallByteDot::add(SmallByteDot::add(sum, weights.low, x), weights.high, x + 4);
  }
};

#if defined(TREADLE_AVX512_BF16) || defined(TREADLE_NEON_I8MM)

struct BfloatDot {
  using Input = Bfloat;
  using Sum = F32;
  using Weights = U32;
  static constexpr int kInputs = 2;
  INLINE static Weights unpack(U32 pairs) { return pairs; }
  INLINE static Sum add(Sum sum, Weights weights, const Input* x) {
#if defined(TREADLE_EMULATED)
    sum = Sum(_mm512_dpbf16_ps(__m512(sum), simde__m512bh(weights), simde__m512bh(broadcast_word(x))));
#elif defined(TREADLE_AVX512_BF16)
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(broadcast_word(x)));
#else
    asm("bfdot %0.4s, %1.8h, %2.8h" : "+w"(sum) : "w"(weights), "w"(broadcast_word(x)));
#endif
    return sum;
  }
};

#else

struct BfloatDot {
  using Input = float;
  using Sum = F32;
  struct Weights {
    F32 first, second;
  };
  static constexpr int kInputs = 2;
  INLINE static Weights unpack(U32 pairs) {
    const F32 low = F32(pairs << 16), high = F32(pairs & 0xffff0000u);
    return kLittleEndian ? Weights{low, high} : Weights{high, low};
  }
  INLINE static Sum add(Sum sum, Weights weights, const Input* x) {
    return sum + weights.first * x[0] + weights.second * x[1];
  }
};

#endif

struct FloatDot {
  using Input = float;
  using Sum = F32;
  using Weights = F32;
  static constexpr int kInputs = 1;
  INLINE static Weights unpack(U32 floats) { return F32(floats); }
  INLINE static Sum add(Sum sum, Weights weights, const Input* x) { return sum + weights * x[0]; }
};
