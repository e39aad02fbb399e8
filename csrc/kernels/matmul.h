// One matrix product for every weight format, from one row to thousands.
#pragma once

constexpr Index kReadAhead = 2048;  // bytes; about what memory delivers during its own latency
constexpr Index kRangeRows = 288;   // a range's prepared inputs stay in the second-level cache

// Consecutive rows that use the same expert's weights, cut into tiles of nearly equal height.
struct RowRange {
  Index expert, first, rows;
};

// One product, whose input rows have been prepared for the codec C.
template <class C>
struct Product {
  const Linear& op;
  uint8_t* prepared;
  Index row_bytes = Tile<C>::row_bytes(op.matrix);

  static Index tile_count(RowRange range) { return TileUnit<C>::tile_count(range.rows); }

  // Calls `visit(tile, first row)` for the tiles numbered from `begin` to `end`.
  template <class Visit>
  INLINE void for_tiles(RowRange range, Index begin, Index end, const Visit& visit) const {
    const Index count = tile_count(range), height = range.rows / count, remainder = range.rows % count;
    for (Index t = begin; t < end; t++) {
      const Index first = range.first + t * height + std::min(t, remainder);
      visit(Tile<C>{prepared + first * row_bytes, height + (t < remainder)}, first);
    }
  }

  template <Activation kActivation, bool kGated>
  void finish(Results results, float* out, Index rows, Index columns) const {
    const float scale = op.scale;
    const bool accumulate = op.accumulate;
    for (Index r = 0, stride = op.out_stride; r < rows; r++, out += stride) {
      UNROLL for (int c = 0; c < (kGated ? kPanel / 2 : kPanel); c += kLanes) {
        if (c >= columns) break;
        F32 value = activate<kActivation>(load(results[r] + c)) * scale;
        if constexpr (kGated) {
          const F32 up = load(results[r] + kPanel / 2 + c);
          value *= kActivation == Activation::clamped_silu ? min(splat(7.0f), max(splat(-7.0f), up)) + 1.0f : up;
        }
        if (accumulate) value += load(out + c, columns - c);
        store(out + c, value, columns - c);
      }
    }
  }

  void multiply_panel(RowRange range, Index panel) const {
    const Matrix& m = op.matrix;
    const Index number = range.expert * m.panels + panel, tiles = tile_count(range);
    const uint8_t* weights = m.data + number * m.panel_bytes;
    // A panel that is read once prefetches just ahead of itself. One that is reread prefetches the next panel evenly.
    const bool streamed = tiles == 1 && tile_vectors(range.rows) == kPanelVectors;
    Prefetch prefetch{uintptr_t(weights) + (streamed ? kReadAhead : m.panel_bytes), ceil_div(64, tiles)};
    Scratch scratch;
    const bool unexpanded = kIsFine<C> && range.rows <= kGemvRows;
    if (m.coding.bits && !unexpanded) {
      prefetch = {uintptr_t(weights) + m.panel_bytes, ceil_div(64 * m.panel_bytes, (tiles + 1) * m.expanded_bytes)};
      uint8_t* expanded = scratch.take<uint8_t>(m.expanded_bytes);
      expand_coded<C>(m, weights, expanded, prefetch);
      weights = expanded;
    }
    const Index column = panel * (m.gated ? kPanel / 2 : kPanel);
    const TileUnit<C> unit(range.rows);
    for_tiles(range, 0, tiles, [&](Tile<C> tile, Index first_row) {
      alignas(64) float results[TileUnit<C>::kRows][kPanel];
      float* out = op.out + first_row * op.out_stride + column;
      for (Index r = 0; r < tile.height; r++) {
        __builtin_prefetch(out + r * op.out_stride, 1);
        if (!m.gated) __builtin_prefetch(out + r * op.out_stride + kPanel / 2, 1);
        UNROLL for (int c = 0; c < kPanel; c += kLanes)
            store(results[r] + c, m.bias ? load(m.bias + number * kPanel + c) : F32{});
      }
      if (!unexpanded) unit.multiply(m, weights, tile, results, prefetch);
      else if constexpr (kIsFine<C>) multiply_coded(m, weights, tile, results);
      if (op.unfused) {
        const Index columns = std::min<Index>(kPanel / 2, m.outputs - column);
        finish<Activation::none, false>(results, out, tile.height, columns);
        for (Index r = 0; r < tile.height; r++)
          std::memcpy(results[r], results[r] + kPanel / 2, kPanel / 2 * sizeof(float));
        return finish<Activation::none, false>(results, out + m.outputs, tile.height, columns);
      }
      with_activation(op.activation, [&]<Activation kActivation>() {
        if (m.gated) finish<kActivation, true>(results, out, tile.height, m.outputs - column);
        else finish<kActivation, false>(results, out, tile.height, m.outputs - column);
      });
    });
  }
};

// Row r of the product is row `sources[r]` of `op.x`, which has `source_rows`; with no `sources`, it is row r.
template <class C>
void multiply_ranges(const Linear& op, const RowRange* ranges, Index range_count, const Index* sources,
                     Index source_rows) {
  const Matrix& m = op.matrix;
  Scratch scratch;
  const Index row_bytes = Tile<C>::row_bytes(m), rows = ranges[range_count - 1].first + ranges[range_count - 1].rows;
  const Product<C> product{op, scratch.take<uint8_t>(rows * row_bytes + TileUnit<C>::kOverread)};

  const bool shared = sources && !m.order;  // a source is prepared once for all its experts
  uint8_t* prepared_sources = scratch.take<uint8_t>(shared ? source_rows * row_bytes : 0);
  const auto source = [&](Index row) { return Tile<C>{prepared_sources + row * row_bytes, 1}; };
  if (shared) parallel_for(source_rows, [&](Index row) { prepare_row(m, op.x + row * m.inputs, source(row), 0); });

  Index max_tiles = 0;
  for (Index i = 0; i < range_count; i++) max_tiles = std::max(max_tiles, product.tile_count(ranges[i]));
  parallel_for(range_count * max_tiles, [&](Index task) {
    const RowRange range = ranges[task / max_tiles];
    const Index t = task % max_tiles;
    product.for_tiles(range, t, std::min(t + 1, product.tile_count(range)), [&](Tile<C> tile, Index first) {
      for (Index r = 0; r < tile.height; r++) {
        if (shared) copy_row(m, source(sources[first + r]), tile, r);
        else prepare_row(m, op.x + (sources ? sources[first + r] : first + r) * m.inputs, tile, r, range.expert);
      }
    });
  });
  parallel_for(range_count * m.panels,
               [&](Index task) { product.multiply_panel(ranges[task / m.panels], task % m.panels); });
}

void multiply(const Linear& op, const RowRange* ranges, Index range_count, const Index* sources = nullptr,
              Index source_rows = 0) {
  with_codec(op.matrix, [&]<class C>(C) { multiply_ranges<C>(op, ranges, range_count, sources, source_rows); });
}

void linear(const Linear& op, Index rows) {
  if (rows == 0) return;
  Scratch scratch;
  const Index count = ceil_div(rows, kRangeRows);
  RowRange* ranges = scratch.take<RowRange>(count);
  for (Index i = 0; i < count; i++) ranges[i] = {0, rows * i / count, rows * (i + 1) / count - rows * i / count};
  multiply(op, ranges, count);
}

void linear_by_head(const LinearByHead& op, Index rows) {
  if (rows == 0) return;
  Scratch scratch;
  const Index heads = op.matrix.experts, inputs = op.matrix.inputs, outputs = op.matrix.outputs;
  float *x = scratch.take<float>(heads * rows * inputs), *y = scratch.take<float>(heads * rows * outputs);
  RowRange* ranges = scratch.take<RowRange>(heads);
  for (Index head = 0; head < heads; head++) ranges[head] = {head, head * rows, rows};
  for_rows(heads * rows, inputs, [&](Index i) {
    std::memcpy(x + i * inputs, op.x + (i % rows * heads + i / rows) * op.x_head_stride, inputs * sizeof(float));
  });
  multiply({y, x, op.matrix, Activation::none, 1, false}, ranges, heads);
  for_rows(heads * rows, outputs, [&](Index i) {
    std::memcpy(op.out + (i % rows * heads + i / rows) * op.out_head_stride, y + i * outputs, outputs * sizeof(float));
  });
}
