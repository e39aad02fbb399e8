// One matrix product for every weight format, from one row to thousands.
#pragma once

constexpr int kPanelVectors = kPanel / kLanes;
constexpr Index kReadAhead = 2048;  // bytes; about what memory delivers during its own latency
constexpr Index kRunRows = 288;     // a run's prepared inputs stay in the second-level cache

// As many rows as leave registers for two vectors of unpacked weights and an input.
template <class C>
constexpr int kTileRows = (kRegisters == 32 ? 12 : 6) - (sizeof(typename C::Dot::Weights) > sizeof(F32) ? kRegisters / 8 : 0);

// Few rows leave registers for more of the panel at once.
constexpr int tile_vectors(Index rows) {
  return std::min(kPanelVectors, rows == 1 ? 8 : rows * 8 <= kRegisters ? 4 : 2);
}

// Weights to ask memory for while computing, at `pace` bytes for each cache line of weights used.
struct Prefetch {
  uintptr_t next;
  Index pace;
  INLINE void advance() {
    __builtin_prefetch(reinterpret_cast<const void*>(next), 0, 2);
    next += pace;
  }
};

// results[row][column...] = the tile's rows times `tile_vectors(kRows)` vectors of the panel's columns.
template <class C, int kRows>
[[gnu::noinline]] void multiply_tile(const Matrix& m, const uint8_t* panel, int column, Tile<C> tile,
                                     float (*__restrict results)[kPanel], Prefetch& shared_prefetch) {
  using Dot = typename C::Dot;
  using Sum = typename Dot::Sum;
  constexpr int kVectors = tile_vectors(kRows), kVectorBytes = kLanes * C::kLaneBytes;
  const typename C::Input* x = tile.inputs(0, 0);
  const GroupSummary* summary = tile.summaries(m);
  const Index group = m.group, inputs = m.padded_inputs;
  Prefetch prefetch = shared_prefetch;

  for (Index first = 0; first < inputs; first += group, summary += kRows) {
    const Half* scales = reinterpret_cast<const Half*>(panel) + column;
    panel += C::kHeaderBytes;
    UNROLL for (int line = 0; line < C::kHeaderBytes * kVectors / kPanelVectors; line += 64) prefetch.advance();
    Sum sums[kRows][kVectors];
    UNROLL for (int r = 0; r < kRows; r++) {
      UNROLL for (int v = 0; v < kVectors; v++) sums[r][v] = C::kQuantized ? Sum(splat(summary[r].start)) : Sum{};
    }
    for (Index block = 0; block < group; block += kBlock, x += kRows * kBlock) {
      _Pragma("GCC unroll 2") for (int k = 0; k < kBlock; k += Dot::kInputs, panel += kPanel * C::kLaneBytes) {
        typename Dot::Weights weights[kVectors];
        UNROLL for (int v = 0; v < kVectors; v++) {
          if (v * kVectorBytes % 64 == 0) prefetch.advance();
          weights[v] = C::fetch(panel + column * C::kLaneBytes + v * kVectorBytes);
        }
        UNROLL for (int r = 0; r < kRows; r++) {
          UNROLL for (int v = 0; v < kVectors; v++) sums[r][v] = Dot::add(sums[r][v], weights[v], x + r * kBlock + k);
        }
      }
    }
    UNROLL for (int v = 0; v < kVectors; v++) {
      UNROLL for (int r = 0; r < kRows; r++) {
        float* result = results[r] + column + v * kLanes;
        if constexpr (C::kQuantized) {
          F32 total = load(result) + Dot::total(sums[r][v]) * load(scales + v * kLanes) * summary[r].scale;
          if constexpr (C::kOffsets) total += load(scales + kPanel + v * kLanes) * summary[r].sum;
          store(result, total);
        } else {
          store(result, load(result) + sums[r][v]);
        }
      }
    }
  }
  shared_prefetch = prefetch;
}

// Consecutive rows that meet the same expert's weights, cut into tiles of nearly equal height.
struct Run {
  Index expert, first, rows;
};

template <class C>
struct Product {
  const Linear& op;
  uint8_t* prepared;
  Index row_bytes = Tile<C>::row_bytes(op.matrix);

  static Index tile_count(Run run) { return ceil_div(run.rows, kTileRows<C>); }

  // Calls `visit(tile, first row)` for the tiles numbered from `begin` to `end`.
  template <class Visit>
  INLINE void for_tiles(Run run, Index begin, Index end, const Visit& visit) const {
    const Index count = tile_count(run), height = run.rows / count, taller = run.rows % count;
    for (Index t = begin; t < end; t++) {
      const Index first = run.first + t * height + std::min(t, taller);
      visit(Tile<C>{prepared + first * row_bytes, height + (t < taller)}, first);
    }
  }

  void finish(float (*results)[kPanel], Index panel, Index first_row, Index rows) const {
    const Matrix& m = op.matrix;
    const int width = m.gated ? kPanel / 2 : kPanel;
    for (Index r = 0; r < rows; r++) {
      float* out = op.out + (first_row + r) * m.outputs + panel * width;
      for (int c = 0; c < width; c += kLanes) {
        const Index left = m.outputs - panel * width - c;
        F32 value = activate(load(results[r] + c), op.activation) * op.scale;
        if (m.gated) value *= load(results[r] + kPanel / 2 + c);
        if (op.accumulate) value += load(out + c, left);
        store(out + c, value, left);
      }
    }
  }

  void multiply_panel(Run run, Index panel) const {
    const Matrix& m = op.matrix;
    const Index number = run.expert * m.panels + panel, tiles = tile_count(run);
    const uint8_t* weights = m.data + number * m.panel_bytes;
    // A panel that is read once is a stream. One that is read many times fetches the next, evenly over that time.
    const bool streamed = tiles == 1 && tile_vectors(run.rows) == kPanelVectors;
    Prefetch prefetch{uintptr_t(weights) + (streamed ? kReadAhead : m.panel_bytes), ceil_div(64, tiles)};
    for_tiles(run, 0, tiles, [&](Tile<C> tile, Index first_row) {
      alignas(64) float results[kTileRows<C>][kPanel];
      for (Index r = 0; r < tile.height; r++) {
        UNROLL for (int c = 0; c < kPanel; c += kLanes)
          store(results[r] + c, m.bias ? load(m.bias + number * kPanel + c) : F32{});
      }
      with_constant<kTileRows<C>>(tile.height, [&]<int kRows>() {
        for (int column = 0; column < kPanel; column += tile_vectors(kRows) * kLanes)
          multiply_tile<C, kRows>(m, weights, column, tile, results, prefetch);
      });
      finish(results, panel, first_row, tile.height);
    });
  }
};

// Row r of the product is row `sources[r]` of `op.x`, which has `source_rows`; with no `sources`, it is row r.
template <class C>
void multiply_runs(const Linear& op, const Run* runs, Index run_count, const Index* sources, Index source_rows) {
  const Matrix& m = op.matrix;
  Scratch scratch;
  const Index row_bytes = Tile<C>::row_bytes(m), rows = runs[run_count - 1].first + runs[run_count - 1].rows;
  const Product<C> product{op, scratch.take<uint8_t>(rows * row_bytes)};

  uint8_t* once = scratch.take<uint8_t>(sources ? source_rows * row_bytes : 0);
  const auto source = [&](Index row) { return Tile<C>{once + row * row_bytes, 1}; };
  if (sources) parallel_for(source_rows, [&](Index row) { prepare_row(m, op.x + row * m.inputs, source(row), 0); });

  Index most_tiles = 0;
  for (Index i = 0; i < run_count; i++) most_tiles = std::max(most_tiles, product.tile_count(runs[i]));
  parallel_for(run_count * most_tiles, [&](Index task) {
    const Run run = runs[task / most_tiles];
    const Index t = task % most_tiles;
    product.for_tiles(run, t, std::min(t + 1, product.tile_count(run)), [&](Tile<C> tile, Index first) {
      for (Index r = 0; r < tile.height; r++) {
        if (sources) copy_row(m, source(sources[first + r]), tile, r);
        else prepare_row(m, op.x + (first + r) * m.inputs, tile, r);
      }
    });
  });
  parallel_for(run_count * m.panels, [&](Index task) { product.multiply_panel(runs[task / m.panels], task % m.panels); });
}

void multiply(const Linear& op, const Run* runs, Index run_count, const Index* sources = nullptr, Index source_rows = 0) {
  with_codec(op.matrix.number, [&]<class C>(C) { multiply_runs<C>(op, runs, run_count, sources, source_rows); });
}

void linear(const Linear& op, Index rows) {
  if (rows == 0) return;
  Scratch scratch;
  const Index count = ceil_div(rows, kRunRows);
  Run* runs = scratch.take<Run>(count);
  for (Index i = 0; i < count; i++) runs[i] = {0, rows * i / count, rows * (i + 1) / count - rows * i / count};
  multiply(op, runs, count);
}
