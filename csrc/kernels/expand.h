// Multiplies a panel in a checkpoint's own quantization, or expands it for a codec. docs/kernels.md has the layout.
#pragma once

constexpr int kGemvRows = 4;

struct CodedPanel {
  const uint8_t* data;
  Coding coding;
  Index inputs;
  Index header_halves = kPanel * (coding.offsets ? 2 : 1);
  const Half* headers = reinterpret_cast<const Half*>(data + kPanel * sizeof(float));
  const uint8_t* low = reinterpret_cast<const uint8_t*>(headers + ceil_div(inputs, coding.group) * header_halves);
  const uint8_t* high = low + inputs / 2 * kPanel;

  // Four inputs from `at` on, a byte each: an E4M3 number, or 128 more than the level (twice the level, for E2M1).
  template <Levels kLevels, int kBits>
  INLINE U32 bytes(size_t at, int column) const {
    if constexpr (kBits == 8) return read<U32>(low + at * kPanel + column * 4);
    U32 codes = read<U32>(low + at / 8 * 4 * kPanel + column * 4) >> uint32_t(at & 4) & 0x0f0f0f0fu;
    if constexpr (kLevels == Levels::fp4) {
      // The magnitudes 0 to 7 stand for 0, 1, 2, 3, 4, 6, 8 and 12. No byte carries into the next.
      const auto byte_mask = [](U32 bits) { return (bits << 8) - bits; };
      const U32 size = codes & 0x07070707u, ones = U32{} + 0x01010101u;
      const U32 level = size + (size & 0x03030303u & byte_mask(size >> 2 & ones)) + ((size + ones) >> 2 & 0x02020202u);
      return 0x80808080u + level - ((level + level) & byte_mask(codes >> 3 & ones));
    }
    UNROLL for (int plane = 0; plane < kBits - 4; plane++) {
      const U32 bits = read<U32>(high + (at / 32 * (kBits - 4) + plane) * 4 * kPanel + column * 4);
      codes |= (bits >> uint32_t(at / 4 % 8) & 0x01010101u) << (4 + plane);
    }
    return codes + 0x01010101u * (128 - (1 << (kBits - 1)));
  }

  template <Levels kLevels>
  INLINE void read_header(const Half* header, int column, F32& scale, F32& offset) const {
    const F32 row_scale = read<F32>(data + column * sizeof(float));
    scale = row_scale * load(header + column) * (kLevels == Levels::fp4 ? 0.5f : 1.0f);
    offset = coding.offsets ? row_scale * load(header + kPanel + column) : F32{};
  }

  // A product of few rows is memory-bound, so it decodes the weights as it reads them, with no expanded copy.
  template <int kRows, Levels kLevels, int kBits>
  [[gnu::noinline]] void multiply_as(const Matrix& m, Tile<FineCodec> tile, Results results) const {
    const CodedPanel panel = *this;
    const Half* header = headers;
    const InputGroup* summary = tile.summaries(m);
    constexpr int kFetches = kBits == 8 ? 3 : 2;  // for four inputs; the next panel arrives while this one is used
    Prefetch prefetch{uintptr_t(data) + m.panel_bytes, ceil_div(4 * m.panel_bytes, kFetches * inputs)};
    for (Index first = 0, used = 0, span = m.group; first < panel.inputs;
         first += span, used += span, summary += kRows) {
      if (used == panel.coding.group) used = 0, header += panel.header_halves;
      const ByteDot::Input* x = tile.inputs(first - first % kBlock, 0) + first % kBlock;
      UNROLL for (int column = 0; column < kPanel; column += 2 * kLanes) {
        ByteDot::Sum sums[kRows][2];
        UNROLL for (int r = 0; r < kRows; r++) sums[r][0] = sums[r][1] = ByteDot::Sum(splat(summary[r].start));
        for (Index outer = 0; outer < span; outer += 16) {
          UNROLL for (Index at = 0; at < 16; at += 4) {
            UNROLL for (int i = 0; i < kFetches; i++) if (column == 0) prefetch.advance();
            UNROLL for (int v = 0; v < 2; v++) {
              const auto weights =
                  ByteDot::unpack(panel.bytes<kLevels, kBits>(((first + outer) & ~15) | at, column + v * kLanes));
              UNROLL for (int r = 0; r < kRows; r++) sums[r][v] =
                  ByteDot::add(sums[r][v], weights, x + r * kBlock + outer + at);
            }
          }
        }
        UNROLL for (int v = 0; v < 2; v++) {
          F32 scale, offset;
          panel.read_header<kLevels>(header, column + v * kLanes, scale, offset);
          UNROLL for (int r = 0; r < kRows; r++) {
            float* result = results[r] + column + v * kLanes;
            store(result,
                  load(result) + ByteDot::total(sums[r][v]) * scale * summary[r].scale + offset * summary[r].sum);
          }
        }
      }
    }
  }

  template <class C, Levels kLevels, int kBits>
  [[gnu::noinline]] void expand_as(uint8_t* __restrict out, Index span, Prefetch& shared_prefetch) const {
    const CodedPanel panel = *this;
    Prefetch prefetch = shared_prefetch;
    const Half* header = headers;
    for (Index first = 0, used = 0; first < panel.inputs; first += span, used += span) {
      if (used == panel.coding.group) used = 0, header += panel.header_halves;
      F32 scale[kPanelVectors], offset[kPanelVectors];
      UNROLL for (int v = 0; v < kPanelVectors; v++)
          panel.read_header<kLevels>(header, v * kLanes, scale[v], offset[v]);
      if constexpr (C::kQuantized)
        std::memcpy(out, scale, sizeof scale), std::memcpy(out + sizeof scale, offset, sizeof offset);
      out += C::kHeaderBytes;
      for (Index step = first; step < first + span; step += 8) {
        UNROLL for (Index half = 0; half < 8; half += 4, out += 4 / C::Dot::kInputs * kPanel * 4) {
          UNROLL for (int line = 0; line < 8 / C::Dot::kInputs; line++) prefetch.advance();
          UNROLL for (int v = 0; v < kPanelVectors; v++) put_four<C, kLevels>(
              out + v * sizeof(U32), panel.bytes<kLevels, kBits>((step & ~7) | half, v * kLanes), scale[v], offset[v]);
        }
      }
    }
    shared_prefetch = prefetch;
  }

  template <class C, Levels kLevels>
  INLINE static void put_four(uint8_t* out, U32 bytes, F32 scale, F32 offset) {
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
      values[i] = (kLevels == Levels::fp8 ? from_fp8(byte) : convert<F32>(I32(byte) - 128)) * scale + offset;
    }
    UNROLL for (int i = 0; i < 4; i++) {
      if constexpr (std::is_same_v<C, Float32Codec>) write(out + i * kPanel * 4, values[i]);
      else if (i % 2 == 0) {
        const U32 first = U32(values[i + !kLittleEndian]) + 0x8000u, second = U32(values[i + kLittleEndian]) + 0x8000u;
        write(out + i / 2 * kPanel * 4, first >> 16 | (second & 0xffff0000u));
      }
    }
  }

  template <class Function>
  INLINE void with_integer_levels(const Function& function) const {
    if (coding.levels == Levels::fp4) function.template operator()<Levels::fp4, 4>();
    else if (coding.bits == 4) function.template operator()<Levels::integer, 4>();
    else if (coding.bits == 5) function.template operator()<Levels::integer, 5>();
    else if (coding.bits == 6) function.template operator()<Levels::integer, 6>();
    else function.template operator()<Levels::integer, 8>();
  }

  void multiply(const Matrix& m, Tile<FineCodec> tile, Results results) const {
    with_constant<kGemvRows>(tile.height, [&]<int kRows>() {
      with_integer_levels([&]<Levels kLevels, int kBits>() { multiply_as<kRows, kLevels, kBits>(m, tile, results); });
    });
  }

  template <class C>
  void expand(uint8_t* out, Index span, Prefetch& prefetch) const {
    if constexpr (std::is_same_v<C, Float32Codec> || std::is_same_v<C, Bfloat16Codec>) {
      if (coding.levels == Levels::fp8) return expand_as<C, Levels::fp8, 8>(out, span, prefetch);
    }
    if constexpr (std::is_same_v<C, Float32Codec> || std::is_same_v<C, FineCodec>)
      with_integer_levels([&]<Levels kLevels, int kBits>() { expand_as<C, kLevels, kBits>(out, span, prefetch); });
  }
};
