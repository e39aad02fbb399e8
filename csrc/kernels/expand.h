// Multiplies a panel in a checkpoint's own quantization, or expands it for a codec.
#pragma once

constexpr int kGemvRows = 4;

// Whether memory delivers most when lines are prefetched in order. On a Zen 5, `PagePrefetch` is a fifth slower.
INLINE bool prefetches_in_order() {
#if defined(__x86_64__)
  return __builtin_cpu_is("amd");
#else
  return false;
#endif
}

// Prefetches weights eight pages at a time, a line of each in turn. Intel's own prefetcher follows each page, so one
// core reads about 1.3 times as fast as from one page after another.
class PagePrefetch {
 public:
  static constexpr Index kPages = 8, kPageBytes = 4096;

  // Covers `bytes` from `first` on, in this many calls of `advance`.
  INLINE PagePrefetch(uintptr_t first, Index bytes, Index calls)
      : position_(first / kPages), stride_(ceil_div(bytes, kPages * calls)) {}

  INLINE void advance() {
    const uintptr_t within = position_ % kPageBytes, address = (position_ - within) * kPages + within;
    UNROLL for (Index page = 0; page < kPages; page++)
        __builtin_prefetch(reinterpret_cast<const void*>(address + page * kPageBytes), 0, 2);
    position_ += stride_;
  }

 private:
  uintptr_t position_, stride_;
};

// How far ahead of a panel's reading its prefetches are. The next panel arrives while this one is used, unless it is so
// large that it could leave the cache again. Upper bits are read all along a panel, so they need the whole of it.
template <class Codes>
INLINE Index prefetch_lead(const Matrix& m, Index header_bytes) {
  constexpr Index kWindow = PagePrefetch::kPages * PagePrefetch::kPageBytes;
  return std::max(+kWindow, Codes::kPlanes ? m.panel_bytes : std::min(m.panel_bytes, header_bytes + 2 * kWindow));
}

// A product of few rows is memory-bound, so it decodes the weights as it reads them, with no expanded copy.
template <class C, class Codes, int kRows>
[[gnu::noinline]] void multiply_codes(const Matrix& m, const uint8_t* panel, Tile<C> tile, Results results) {
  using Dot = typename C::Dot;
  const Codes codes(m, panel);
  PanelScales scales(m, panel);
  const InputGroup* summary = tile.summaries(m);
  const size_t inputs = m.padded_inputs, span = m.group;
  constexpr int kCalls = ceil_div(Codes::kFetches, PagePrefetch::kPages);  // for each 16 inputs
  PagePrefetch prefetch(uintptr_t(panel) + prefetch_lead<Codes>(m, codes.low - panel), m.panel_bytes,
                        inputs / 16 * kCalls);
  const bool is_in_order = prefetches_in_order();
  const Index stride = ceil_div(m.panel_bytes, inputs / 16);
  uintptr_t ahead = uintptr_t(codes.low) + PagePrefetch::kPageBytes;
  F32 totals[kRows][kPanelVectors];
  UNROLL for (int r = 0; r < kRows; r++) {
    UNROLL for (int v = 0; v < kPanelVectors; v++) totals[r][v] = load(results[r] + v * kLanes);
  }
  for (size_t first = 0; first < inputs; first += span, summary += kRows) {
    scales.move_to(first);
    UNROLL for (int pair = 0; pair < kPanelVectors; pair += 2) {
      typename Dot::Sum sums[kRows][2];
      UNROLL for (int r = 0; r < kRows; r++) sums[r][0] = sums[r][1] = typename Dot::Sum(splat(summary[r].start));
      size_t at = first;
      do {
        const typename Dot::Input* x = tile.inputs(0, 0) + (at - at % kBlock) * kRows + at % kBlock;
        if (pair == 0 && is_in_order) {
          UNROLL for (int line = 0; line < Codes::kFetches - 1; line++)
              __builtin_prefetch(reinterpret_cast<const void*>(ahead + 64 * line));
          ahead += stride;
        } else if (pair == 0) {
          UNROLL for (int i = 0; i < kCalls; i++) prefetch.advance();
        }
        UNROLL for (int step = 0; step < 4; step++) {
          UNROLL for (int v = 0; v < 2; v++) {
            const auto weights = Dot::unpack(codes.bytes(at, step, (pair + v) * kLanes));
            UNROLL for (int r = 0; r < kRows; r++) sums[r][v] =
                Dot::add(sums[r][v], weights, x + r * kBlock + 4 * step);
          }
        }
      } while ((at += 16) < first + span);
      UNROLL for (int v = pair; v < pair + 2; v++) {
        const F32 scale = scales.scale<Codes>(v);
        UNROLL for (int r = 0; r < kRows; r++) totals[r][v] += Dot::total(sums[r][v - pair]) * scale * summary[r].scale;
        if (!scales.coding.offsets) continue;
        const F32 offset = scales.offset<Codes>(v);
        UNROLL for (int r = 0; r < kRows; r++) totals[r][v] += offset * summary[r].sum;
      }
    }
  }
  UNROLL for (int r = 0; r < kRows; r++) {
    UNROLL for (int v = 0; v < kPanelVectors; v++) store(results[r] + v * kLanes, totals[r][v]);
  }
}

template <class C>
void multiply_coded(const Matrix& m, const uint8_t* panel, Tile<C> tile, Results results) {
  with_constant<kGemvRows>(tile.height, [&]<int kRows>() {
    with_integer_codes(m.coding, [&]<class Codes>() { multiply_codes<C, Codes, kRows>(m, panel, tile, results); });
  });
}

// Writes four inputs' weights for one vector of columns, in the layout of the codec C.
template <class C, bool kFp8>
INLINE void put_four(uint8_t* out, U32 bytes, int zero, F32 scale, F32 offset) {
  if constexpr (C::kQuantized) return write(out, bytes);
  F32 values[4];
  UNROLL for (int i = 0; i < 4; i++) {
    const U32 byte = bytes >> 8 * (kLittleEndian ? i : 3 - i) & 255u;
    if constexpr (std::is_same_v<C, Bfloat16Codec>) {
      // Treats a subnormal as a normal number, with an error of less than 1/50,000 of the largest code.
      const U32 bits = U32(I32(bytes << 8 * (kLittleEndian ? 3 - i : i)) >> 4) & 0x87f00000u;
      values[i] = F32(bits | 112u << 23) * (scale * 256.0f) + offset;
      continue;
    }
    values[i] = (kFp8 ? from_fp8(byte) : convert<F32>(I32(byte) - zero)) * scale + offset;
  }
  UNROLL for (int i = 0; i < 4; i++) {
    if constexpr (std::is_same_v<C, Float32Codec>) write(out + i * kPanel * 4, values[i]);
    else if (i % 2 == 0) {
      const U32 first = U32(values[i + !kLittleEndian]) + 0x8000u, second = U32(values[i + kLittleEndian]) + 0x8000u;
      write(out + i / 2 * kPanel * 4, first >> 16 | (second & 0xffff0000u));
    }
  }
}

template <class C, class Codes, bool kFp8 = false>
[[gnu::noinline]] void expand_codes(const Matrix& m, const uint8_t* panel, uint8_t* __restrict out,
                                    Prefetch& shared_prefetch) {
  const Codes codes(m, panel);
  PanelScales scales(m, panel);
  Prefetch prefetch = shared_prefetch;
  const size_t inputs = m.padded_inputs, span = C::kQuantized ? m.group : 16;
  const int zero = zero_point(m.coding);
  for (size_t first = 0; first < inputs; first += span) {
    scales.move_to(first);
    F32 scale[kPanelVectors], offset[kPanelVectors];
    UNROLL for (int v = 0; v < kPanelVectors; v++) scale[v] = scales.scale<Codes>(v),
                                                   offset[v] = scales.coding.offsets ? scales.offset<Codes>(v) : F32{};
    if constexpr (C::kQuantized)
      std::memcpy(out, scale, sizeof scale), std::memcpy(out + sizeof scale, offset, sizeof offset);
    out += C::kHeaderBytes;
    for (size_t at = first; at < first + span; at += 16) {
      UNROLL for (int step = 0; step < 4; step++, out += 4 / C::Dot::kInputs * kPanel * 4) {
        UNROLL for (int line = 0; line < 8 / C::Dot::kInputs; line++) prefetch.advance();
        UNROLL for (int v = 0; v < kPanelVectors; v++)
            put_four<C, kFp8>(out + v * sizeof(U32), codes.bytes(at, step, v * kLanes), zero, scale[v], offset[v]);
      }
    }
  }
  shared_prefetch = prefetch;
}

// For float32, which takes bitsandbytes' levels unrounded.
void expand_exactly(const Matrix& m, const uint8_t* panel, const BnbLevels& levels, uint8_t* out) {
  const PanelCodes<4> codes(m, panel);
  PanelScales scales(m, panel);
  for (Index first = 0; first < m.padded_inputs; first += 16) {
    scales.move_to(first);
    for (int v = 0; v < kPanelVectors; v++) {
      const F32 scale = scales.scale<PanelCodes<4>>(v);
      const F32 offset = m.coding.offsets ? scales.offset<PanelCodes<4>>(v) : F32{};
      for (int i = 0; i < 16; i++) {
        const U32 code = codes.bytes(first, i / 4, v * kLanes) >> 8 * (kLittleEndian ? i % 4 : 3 - i % 4) & 15u;
        F32 level;
        for (int lane = 0; lane < kLanes; lane++) level[lane] = levels.exact[code[lane]];
        write(out + ((first + i) * kPanel + v * kLanes) * sizeof(float), level * scale + offset);
      }
    }
  }
}

template <class C>
void expand_coded(const Matrix& m, const uint8_t* panel, uint8_t* out, Prefetch& prefetch) {
  if (const BnbLevels* levels = bnb_levels(m.coding.levels); levels && std::is_same_v<C, Float32Codec>)
    return expand_exactly(m, panel, *levels, out);
  if constexpr (std::is_same_v<C, Float32Codec> || std::is_same_v<C, Bfloat16Codec>) {
    if (m.coding.levels == Levels::fp8) return expand_codes<C, PanelCodes<8>, true>(m, panel, out, prefetch);
  }
  if constexpr (std::is_same_v<C, Float32Codec> || kIsFine<C>)
    with_integer_codes(m.coding, [&]<class Codes>() { expand_codes<C, Codes>(m, panel, out, prefetch); });
}
