// The inner loop of a product: a tile of rows times a panel of weights, summed in registers.
#pragma once

constexpr int kPanelVectors = kPanel / kLanes;

using Results = float (*)[kPanel];

// As many rows as leave registers for two vectors of unpacked weights and an input.
template <class C>
constexpr int kRegisterRows = (kRegisters == 32 ? 12 : 6) -
                              (sizeof(typename C::Dot::Weights) > sizeof(F32) ? kRegisters / 8 : 0);

// Few rows leave registers for more of the panel at once.
constexpr int tile_vectors(Index rows) {
  return std::min(kPanelVectors, rows == 1 ? 8 : rows * 8 <= kRegisters ? 4 : 2);
}

// Prefetches weights during a product. It advances `stride` bytes for each cache line of weights used.
struct Prefetch {
  uintptr_t next;
  Index stride;
  INLINE void advance() {
    __builtin_prefetch(reinterpret_cast<const void*>(next), 0, 2);
    next += stride;
  }
};

// Adds one span of inputs. `weights` points at the tile's first column.
template <class C, int kRows, int kVectors>
INLINE void add_span(typename C::Dot::Sum (&sums)[kRows][kVectors], const uint8_t* weights, const typename C::Input* x,
                     Prefetch& prefetch) {
  using Dot = typename C::Dot;
  constexpr int kVectorBytes = kLanes * C::kLaneBytes;
  for (int k = 0; k < C::kSpan; k += Dot::kInputs, weights += kPanel * C::kLaneBytes) {
    typename Dot::Weights unpacked[kVectors];
    UNROLL for (int v = 0; v < kVectors; v++) {
      if (v * kVectorBytes % 64 == 0) prefetch.advance();
      unpacked[v] = C::fetch(weights + v * kVectorBytes);
    }
    UNROLL for (int r = 0; r < kRows; r++) {
      UNROLL for (int v = 0; v < kVectors; v++) sums[r][v] = Dot::add(sums[r][v], unpacked[v], x + r * kBlock + k);
    }
  }
}

#if defined(TREADLE_NEON_I8MM)
// The same, for integers, by an instruction that takes two rows and two columns over eight inputs.
template <class C, int kRows, int kVectors>
INLINE void add_span_in_pairs(typename C::Dot::Sum (&sums)[kRows][kVectors], const uint8_t* weights,
                              const typename C::Input* x, Prefetch& prefetch) {
  // Regroups two rows of four columns as two 2 x 2 blocks. It is its own inverse.
  const auto transpose_pairs = [&]() __attribute__((always_inline)) {
    UNROLL for (int r = 0; r + 1 < kRows; r += 2) {
      UNROLL for (int v = 0; v < kVectors; v++) {
        const int64x2_t a = int64x2_t(sums[r][v]), b = int64x2_t(sums[r + 1][v]);
        sums[r][v] = I32(vzip1q_s64(a, b)), sums[r + 1][v] = I32(vzip2q_s64(a, b));
      }
    }
  };
  transpose_pairs();
  for (int k = 0; k < C::kSpan; k += 8, weights += 8 / C::Dot::kInputs * kPanel * 4) {
    UNROLL for (int line = 0; line < 8 / C::Dot::kInputs; line++) prefetch.advance();
    UNROLL for (int v = 0; v < kVectors; v++) {
      NibbleDot::Weights eight;
      if constexpr (C::Dot::kInputs == 8) eight = C::fetch(weights + v * 16);
      else eight = {C::fetch(weights + v * 16), C::fetch(weights + kPanel * 4 + v * 16)};
      const int8x16_t left = int8x16_t(vzip1q_u32(uint32x4_t(eight.low), uint32x4_t(eight.high)));
      const int8x16_t right = int8x16_t(vzip2q_u32(uint32x4_t(eight.low), uint32x4_t(eight.high)));
      UNROLL for (int r = 0; r + 1 < kRows; r += 2) {
        const int8x16_t rows = vcombine_s8(vld1_s8(x + r * kBlock + k), vld1_s8(x + (r + 1) * kBlock + k));
        sums[r][v] = I32(vmmlaq_s32(int32x4_t(sums[r][v]), rows, left));
        sums[r + 1][v] = I32(vmmlaq_s32(int32x4_t(sums[r + 1][v]), rows, right));
      }
      if (kRows % 2) sums[kRows - 1][v] = NibbleDot::add(sums[kRows - 1][v], eight, x + (kRows - 1) * kBlock + k);
    }
  }
  transpose_pairs();
}
#endif

// Turns one vector of a group's sums into floats and adds them to the results.
template <class C>
struct GroupScale {
  F32 scale = {}, offset = {};

  INLINE explicit GroupScale(const typename C::Header* header) {
    if constexpr (C::kQuantized) scale = load(header);
    if constexpr (C::kOffsets) offset = load(header + kPanel);
  }

  INLINE void add(float* result, typename C::Dot::Sum sum, const InputGroup* row) const {
    F32 total = load(result);
    if constexpr (C::kQuantized) total += C::Dot::total(sum) * scale * row->scale;
    else total += sum;
    if constexpr (C::kOffsets) total += offset * row->sum;
    store(result, total);
  }
};

// results[row][column...] += the tile's rows times `tile_vectors(kRows)` vectors of the panel's columns.
template <class C, int kRows>
[[gnu::noinline]] void multiply_columns(const Matrix& m, const uint8_t* panel, int column, Tile<C> tile,
                                        Results results, Prefetch& shared_prefetch) {
  using Sum = typename C::Dot::Sum;
  constexpr int kVectors = tile_vectors(kRows);
  const typename C::Input* x = tile.inputs(0, 0);
  const InputGroup* summary = tile.summaries(m);
  const Index group = C::kOffsets && C::kSpan == kBlock ? kBlock : m.group, inputs = m.padded_inputs;
  Prefetch prefetch = shared_prefetch;

  for (Index first = 0; first < inputs; first += group, summary += C::kQuantized ? kRows : 0) {
    const auto* header = reinterpret_cast<const typename C::Header*>(panel) + column;
    panel += C::kHeaderBytes;
    UNROLL for (int line = 0; line < C::kHeaderBytes * kVectors / kPanelVectors; line += 64) prefetch.advance();
    Sum sums[kRows][kVectors];
    UNROLL for (int r = 0; r < kRows; r++) {
      UNROLL for (int v = 0; v < kVectors; v++) sums[r][v] = C::kQuantized ? Sum(splat(summary[r].start)) : Sum{};
    }
    Index left = group;
    do {
#if defined(TREADLE_NEON_I8MM)
      if constexpr (C::kQuantized && kRows > 1) add_span_in_pairs<C>(sums, panel + column * C::kLaneBytes, x, prefetch);
      else
#endif
        add_span<C>(sums, panel + column * C::kLaneBytes, x, prefetch);
      x += C::kSpan, panel += C::kSpanBytes;
      if (C::kSpan == kBlock || (first + group - left + C::kSpan) % kBlock == 0) x += (kRows - 1) * kBlock;
    } while (left -= C::kSpan);
    UNROLL for (int v = 0; v < kVectors; v++) {
      const GroupScale<C> scale(header + v * kLanes);
      UNROLL for (int r = 0; r < kRows; r++) scale.add(results[r] + column + v * kLanes, sums[r][v], summary + r);
    }
  }
  shared_prefetch = prefetch;
}

// How a codec's tiles are multiplied. A matrix unit specializes this.
template <class C>
struct TileUnit {
  static constexpr int kRows = kRegisterRows<C>;
  static constexpr Index kOverread = 0;  // bytes that may be read past a tile

  static Index tile_count(Index rows) { return ceil_div(rows, kRows); }

  explicit TileUnit(Index /*rows*/) {}

  void multiply(const Matrix& m, const uint8_t* panel, Tile<C> tile, Results results, Prefetch& prefetch) const {
    with_constant<kRows>(tile.height, [&]<int kHeight>() {
      for (int column = 0; column < kPanel; column += tile_vectors(kHeight) * kLanes)
        multiply_columns<C, kHeight>(m, panel, column, tile, results, prefetch);
    });
  }
};
