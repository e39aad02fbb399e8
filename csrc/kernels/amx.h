// int8 and bfloat16 tiles on Intel's matrix unit. Half a panel is already the shape of its second operand.
#pragma once

template <class C>
requires(std::is_same_v<C, Int8Codec> || std::is_same_v<C, Bfloat16Codec>) struct TileUnit<C> {
  static constexpr int kRows = 32;
  static constexpr int kVectorRows = 3;  // so few rows are bound by memory, and stay on the vector unit
  static constexpr Index kRowBytes = kBlock * sizeof(typename C::Input);
  static constexpr Index kOverread = 16 * kRowBytes;  // a register always takes 16 rows; the extra results are ignored

  explicit TileUnit(Index rows) {
    if (rows > kVectorRows) amx::configure();
  }

  void multiply(const Matrix& m, const uint8_t* panel, Tile<C> tile, Results results, Prefetch& prefetch) const {
    if (tile.height > 16) return multiply_halves<2>(m, panel, tile, results, prefetch);
    if (tile.height > kVectorRows) return multiply_halves<1>(m, panel, tile, results, prefetch);
    with_constant<kVectorRows>(
        tile.height, [&]<int kHeight>() { multiply_columns<C, kHeight>(m, panel, 0, tile, results, prefetch); });
  }

  // Registers 0 to 3 hold sums, 4 and 5 inputs, 6 and 7 weights.
  template <int kHalves>
  static void multiply_halves(const Matrix& m, const uint8_t* panel, Tile<C> tile, Results results,
                              Prefetch& prefetch) {
    using Sum = typename C::Dot::Sum;
    constexpr bool kIntegers = C::kQuantized;
    const GroupSummary* summary = tile.summaries(m);
    for (Index first = 0; first < m.padded_inputs; first += m.group, summary += kIntegers ? tile.height : 0) {
      const Half* header = reinterpret_cast<const Half*>(panel);
      panel += C::kHeaderBytes;
      if (kIntegers) prefetch.advance();
      amx::zero<0>(), amx::zero<1>();
      if (kHalves == 2) amx::zero<2>(), amx::zero<3>();
      for (Index block = first; block < first + m.group; block += kBlock) {
        const uint8_t* x = reinterpret_cast<const uint8_t*>(tile.inputs(block, 0));
        for (Index at = 0; at < kRowBytes; at += 64, panel += 16 * 128) {
          amx::load<6>(panel, 128), amx::load<7>(panel + 64, 128), amx::load<4>(x + at, kRowBytes);
          amx::add<kIntegers, 0, 4, 6>(), amx::add<kIntegers, 1, 4, 7>();
          if (kHalves == 2) {
            amx::load<5>(x + 16 * kRowBytes + at, kRowBytes);
            amx::add<kIntegers, 2, 5, 6>(), amx::add<kIntegers, 3, 5, 7>();
          }
          for (int line = 0; line < 32; line++) prefetch.advance();
        }
      }
      alignas(64) Sum sums[kRows][2];
      amx::store<0>(&sums[0][0], 128), amx::store<1>(&sums[0][1], 128);
      if (kHalves == 2) amx::store<2>(&sums[16][0], 128), amx::store<3>(&sums[16][1], 128);
      for (int v = 0; v < 2; v++) {
        const GroupScale<C> scale(header + v * kLanes);
        for (Index r = 0; r < tile.height; r++) {
          if constexpr (kIntegers) sums[r][v] += summary[r].start;
          scale.add(results[r] + v * kLanes, sums[r][v], summary + r);
        }
      }
    }
  }
};
