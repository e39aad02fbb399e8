// A codec for each weight format: its dot product, and how a group's sums become floats.
#pragma once

// A group of a panel is `kHeaderBytes` of scales (and offsets), then steps of `Dot::kInputs` inputs each.
template <class DotType, int kZeroPoint = 0, bool kHasOffsets = false, class HeaderType = Half, int kMinGroup = kBlock>
struct Codec {
  using Dot = DotType;
  using Input = typename Dot::Input;
  using Header = HeaderType;
  static constexpr int kZero = kZeroPoint, kSpan = kMinGroup;
  static constexpr bool kQuantized = kZeroPoint != 0, kOffsets = kHasOffsets;
  static constexpr int kHeaderBytes = (kQuantized + kOffsets) * kPanel * sizeof(Header);
  static constexpr int kLaneBytes = 4, kSpanBytes = kSpan / Dot::kInputs * kPanel * kLaneBytes;
  INLINE static auto fetch(const uint8_t* from) { return Dot::unpack(read<U32>(from)); }
};

using Float32Codec = Codec<FloatDot>;
using Bfloat16Codec = Codec<BfloatDot>;
using Int8Codec = Codec<PairDot, 128>;        // weight = scale * (code - 128)
using Int4Codec = Codec<NibbleDot, 8, true>;  // weight = scale * (code - 8) + offset
using FineCodec = Codec<ByteDot, 128, true, float, 16>;

struct Float16Codec : Codec<FloatDot> {
  static constexpr int kLaneBytes = 2, kSpanBytes = kSpan * kPanel * kLaneBytes;
  INLINE static F32 fetch(const uint8_t* from) { return load(reinterpret_cast<const Half*>(from)); }
};

template <class Function>
INLINE void with_codec(Number number, const Function& function) {
  switch (number) {
    case Number::float32: return function(Float32Codec{});
    case Number::bfloat16: return function(Bfloat16Codec{});
    case Number::float16: return function(Float16Codec{});
    case Number::int8: return function(Int8Codec{});
    case Number::int4: return function(Int4Codec{});
    default: return function(FineCodec{});
  }
}
