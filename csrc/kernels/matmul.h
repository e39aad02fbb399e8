// One matrix product for every weight format, from one row to thousands.
#pragma once

#include "wide_tile.h"

constexpr Index kReadAhead = 2048;    // bytes; about what memory delivers during its own latency
constexpr Index kRangeRows = 288;     // a range's prepared inputs stay in the second-level cache,
constexpr Index kSliceInputs = 2304;  // if its rows are no longer than this
constexpr Index kTasksPerThread = 4;  // with fewer, threads wait for the last one

// Consecutive rows that use the same expert's weights, cut into tiles of nearly equal height.
struct RowRange {
  Index expert, first, rows;
};

Index row_count(const RowRange* ranges, Index count) { return ranges[count - 1].first + ranges[count - 1].rows; }

template <Activation kActivation, bool kGated>
void write_results(const Linear& op, Results results, float* out, Index rows, Index columns) {
  const float scale = op.scale;
  const bool accumulate = op.accumulate;
  for (Index r = 0, stride = op.out_stride; r < rows; r++, out += stride) {
    UNROLL for (int c = 0; c < (kGated ? kPanel / 2 : kPanel); c += kLanes) {
      if (c >= columns) break;
      F32 value = activate<kActivation>(load(results[r] + c)) * scale;
      if constexpr (kGated) value *= gated_input<kActivation>(load(results[r] + kPanel / 2 + c));
      if (accumulate) value += load(out + c, columns - c);
      store(out + c, value, columns - c);
    }
  }
}

// Activates one panel's results, and writes them to `op.out` from this row and column on.
void finish_panel(const Linear& op, Results results, Index row, Index rows, Index column) {
  const Matrix& m = op.matrix;
  float* out = op.out + row * op.out_stride + column;
  if (op.unfused) {
    const Index columns = std::min<Index>(kPanel / 2, m.outputs - column);
    write_results<Activation::none, false>(op, results, out, rows, columns);
    for (Index r = 0; r < rows; r++) std::memcpy(results[r], results[r] + kPanel / 2, kPanel / 2 * sizeof(float));
    return write_results<Activation::none, false>(op, results, out + m.outputs, rows, columns);
  }
  with_activation(op.activation, [&]<Activation kActivation>() {
    if (m.gated) write_results<kActivation, true>(op, results, out, rows, m.outputs - column);
    else write_results<kActivation, false>(op, results, out, rows, m.outputs - column);
  });
}

// Long rows are multiplied a slice of inputs at a time. The results are carried from each slice to the next as they
// are, so they are the same to the bit.
struct Slice {
  Matrix matrix;  // the op's, cut to the slice's inputs
  Index first_input = 0;
  bool is_last = true;
  Results carried = nullptr;  // for each task's panels and each tile; null if there is one slice
};

// One slice's product. A task is a range of rows times the `kPanels` panels that the unit takes at once.
template <class C, class Unit>
struct Product {
  static constexpr Index kPanels = unit_panels<Unit>();

  const Linear& op;
  const Slice& slice;
  const RowRange* ranges;
  Index range_count;
  uint8_t* prepared;
  const Matrix& m = slice.matrix;
  Index row_bytes = Tile<C>::row_bytes(m), range_tasks = ceil_div(m.panels, kPanels);
  Index rows = row_count(ranges, range_count);

  // Calls `visit(tile, first row)` for the tiles numbered from `begin` to `end`.
  template <class Visit>
  INLINE void for_tiles(RowRange range, Index begin, Index end, const Visit& visit) const {
    const Index count = Unit::tile_count(range.rows), height = range.rows / count, remainder = range.rows % count;
    for (Index t = begin; t < std::min(end, count); t++) {
      const Index first = range.first + t * height + std::min(t, remainder);
      visit(Tile<C>{prepared + first * row_bytes, height + (t < remainder)}, first);
    }
  }

  // Row r of the product is row `sources[r]` of `op.x`, which has `source_rows`; with no `sources`, it is row r.
  void prepare(const Index* sources, Index source_rows) const {
    Scratch scratch;
    const auto input = [&](Index row) { return op.x + row * op.matrix.inputs + slice.first_input; };
    const bool shared = sources && !m.order;  // a source is prepared once for all its experts
    uint8_t* prepared_sources = scratch.take<uint8_t>(shared ? source_rows * row_bytes : 0);
    const auto source = [&](Index row) { return Tile<C>{prepared_sources + row * row_bytes, 1}; };
    if (shared) parallel_for(source_rows, [&](Index row) { prepare_row(m, input(row), source(row), 0); });

    Index max_tiles = 0;
    for (Index i = 0; i < range_count; i++) max_tiles = std::max(max_tiles, Unit::tile_count(ranges[i].rows));
    parallel_for(range_count * max_tiles, [&](Index task) {
      const RowRange range = ranges[task / max_tiles];
      for_tiles(range, task % max_tiles, task % max_tiles + 1, [&](Tile<C> tile, Index first) {
        for (Index r = 0; r < tile.height; r++) {
          if (shared) copy_row(m, source(sources[first + r]), tile, r);
          else prepare_row(m, input(sources ? sources[first + r] : first + r), tile, r, range.expert);
        }
      });
    });
  }

  // Where the panels do not divide evenly, a range's last task starts at one that the task before it also has.
  Index first_panel(Index task) const { return std::min(task % range_tasks * kPanels, m.panels - kPanels); }

  Index panel_number(Index task) const { return ranges[task / range_tasks].expert * m.panels + first_panel(task); }

  void multiply(Index task) const {
    const RowRange range = ranges[task / range_tasks];
    const Index panel = first_panel(task), number = panel_number(task), tiles = Unit::tile_count(range.rows);
    const uint8_t* weights = m.data + number * m.panel_bytes;
    const Index next_task = std::min(task + 1, range_count * range_tasks - 1);
    const uintptr_t next = uintptr_t(m.data + panel_number(next_task) * m.panel_bytes);
    // A lone panel that is read once prefetches just ahead of itself. Others prefetch the next task's evenly.
    const bool streamed = kPanels == 1 && tiles == 1 && tile_vectors(range.rows) == kPanelVectors;
    Prefetch prefetch{streamed ? uintptr_t(weights) + kReadAhead : next, ceil_div(64, tiles)};
    Scratch scratch;
    const bool unexpanded = kIsFine<C> && range.rows <= kGemvRows;
    if (m.coding.bits && !unexpanded) {
      prefetch = {next, ceil_div(64 * m.panel_bytes, (tiles + 1) * m.expanded_bytes)};
      uint8_t* expanded = scratch.take<uint8_t>(m.expanded_bytes);
      expand_coded<C>(m, weights, expanded, prefetch);
      weights = expanded;
    }
    const Index columns = m.gated ? kPanel / 2 : kPanel;
    const Unit unit(range.rows);
    for_tiles(range, 0, tiles, [&](Tile<C> tile, Index row) {
      alignas(64) float own[kPanels * Unit::kRows][kPanel];
      const Results results = slice.carried ? slice.carried + (task % range_tasks * rows + row) * kPanels : own;
      for (Index p = 0; p < kPanels; p++)
        start_panel(results + p * tile.height, number + p, row, tile.height, (panel + p) * columns);
      if (!unexpanded) unit.multiply(m, weights, tile, results, prefetch);
      else if constexpr (kIsFine<C>) multiply_coded(m, weights, tile, results);
      for (Index p = task % range_tasks * kPanels - panel; slice.is_last && p < kPanels; p++)
        finish_panel(op, results + p * tile.height, row, tile.height, (panel + p) * columns);
    });
  }

  // Sets one panel's results to the bias, unless they are carried, and prefetches what the tile will write.
  INLINE void start_panel(Results results, Index number, Index row, Index height, Index column) const {
    const float* bias = m.bias ? m.bias + number * kPanel : nullptr;
    for (Index r = 0; r < height; r++) {
      const float* out = slice.is_last ? op.out + (row + r) * op.out_stride + column : nullptr;
      if (out) __builtin_prefetch(out, 1);
      if (out && !m.gated) __builtin_prefetch(out + kPanel / 2, 1);
      if (slice.carried) {
        const float* next_tile = results[r] + kPanels * height * kPanel;
        __builtin_prefetch(next_tile, 1), __builtin_prefetch(next_tile + kPanel / 2, 1);
      }
      if (slice.first_input == 0) {
        UNROLL for (int c = 0; c < kPanel; c += kLanes) store(results[r] + c, bias ? load(bias + c) : F32{});
      }
    }
  }
};

template <class C, class Unit>
void multiply_ranges(const Linear& op, const RowRange* ranges, Index range_count, const Index* sources,
                     Index source_rows) {
  const Matrix& m = op.matrix;
  const Index rows = row_count(ranges, range_count), groups = m.padded_inputs / m.group;
  // The carried results must be smaller than the inputs, or they would cost what slices save.
  const bool sliced = std::is_same_v<C, Int8Codec> && !kHasMatrixUnit && Unit::tile_count(rows / range_count) > 1 &&
                      m.panels * kPanel < m.inputs;
  const Index slices = sliced ? ceil_div(m.padded_inputs, kSliceInputs) : 1;
  Scratch scratch;
  uint8_t* prepared = scratch.take<uint8_t>(rows * Tile<C>::row_bytes(m) + Unit::kOverread);
  Slice slice{m};
  if (slices > 1) slice.carried = scratch.take<float[kPanel]>(rows * round_up(m.panels, unit_panels<Unit>()));
  for (Index s = 0; s < slices; s++) {
    if (slices > 1) {
      const Index first = groups * s / slices, end = groups * (s + 1) / slices;
      slice.first_input = first * m.group, slice.is_last = end == groups;
      slice.matrix.data = m.data + first * (m.panel_bytes / groups);
      slice.matrix.input_scale = m.input_scale + slice.first_input;
      slice.matrix.padded_inputs = (end - first) * m.group;
      slice.matrix.inputs = std::min(m.inputs, end * m.group) - slice.first_input;
    }
    const Product<C, Unit> product{op, slice, ranges, range_count, prepared};
    product.prepare(sources, source_rows);
    parallel_for(range_count * product.range_tasks, [&](Index task) { product.multiply(task); });
  }
}

void multiply(const Linear& op, const RowRange* ranges, Index range_count, const Index* sources = nullptr,
              Index source_rows = 0) {
  const bool has_few_rows = row_count(ranges, range_count) <= FourPanelUnit::kRows * range_count;
  const auto has_enough_tasks = [&](Index panels) {
    return range_count * (op.matrix.panels / panels) >= kTasksPerThread * thread_count();
  };
  with_codec(op.matrix, [&]<class C>(C) {
    if constexpr (kHasFourPanels<C>) {
      if (has_few_rows && has_enough_tasks(FourPanelUnit::kPanels))
        return multiply_ranges<C, FourPanelUnit>(op, ranges, range_count, sources, source_rows);
    }
    if constexpr (kHasTwoPanels<C>) {
      if (!has_few_rows && has_enough_tasks(TwoPanelUnit::kPanels))
        return multiply_ranges<C, TwoPanelUnit>(op, ranges, range_count, sources, source_rows);
    }
    multiply_ranges<C, TileUnit<C>>(op, ranges, range_count, sources, source_rows);
  });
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
