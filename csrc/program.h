// Ops recorded over Python's arrays. Every shape is checked when an op is recorded, and every index when it runs.
#pragma once
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <functional>
#include <limits>
#include <mutex>
#include <set>
#include <stdexcept>
#include <utility>

#include "ops.h"
#include "shared_sum.h"
#include "threads.h"

namespace nb = nanobind;

namespace treadle {
namespace {

template <class T, size_t kDimensions>
using Array = nb::ndarray<T, nb::ndim<kDimensions>, nb::c_contig, nb::device::cpu>;
using Rows = Array<float, 2>;
using Columns = nb::ndarray<float, nb::ndim<2>, nb::device::cpu>;  // some columns of Rows
using Floats = Array<const float, 1>;
using Ints = Array<const int32_t, 1>;
using ByteRows = Array<uint8_t, 2>;
using HeadSizes = std::tuple<Index, Index, Index>;
using BatchArrays = std::tuple<Ints, Ints, Ints, std::optional<Ints>, std::optional<Ints>, std::optional<Ints>>;
using SparsityFields = std::tuple<Index, Index, Index, Index, Index>;
using CodingFields = std::tuple<Levels, Index, Index, bool, bool>;
using RoutingFields = std::tuple<bool, bool, Index, Index, std::optional<Floats>, std::optional<Floats>>;
using RecurrenceFields = std::tuple<Index, Index, Index, Index, Floats, Floats, std::optional<Floats>>;

std::mutex op_mutex;

auto run_exclusively(const auto& work) {
  nb::gil_scoped_release released;
  std::lock_guard lock(op_mutex);
  return work();
}

void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

bool is_small(Index size) { return size > 0 && size <= 4096; }

Index width_of(const auto& array) { return array.shape(1); }

Index float_bytes(Number number) {
  require(number <= Number::float16, "expected a float format");
  return number == Number::float32 ? 4 : 2;
}

Index cache_bytes(Number number) {
  require(number != Number::bfloat16, "a 16-bit cache is float16");
  return number == Number::int8 || number == Number::fp8 || number == Number::fp8_e5m2 ? 1 : float_bytes(number);
}

const Kernels& kernels_for(const std::string& name) {
  for (const Isa* isa = instruction_sets(); isa->name; isa++) {
    if (isa->name == name && isa->kernels) return *isa->kernels;
  }
  throw std::invalid_argument("this CPU cannot run " + name);
}

struct PackedMatrix {
  Matrix matrix;
  Array<const uint8_t, 1> data;
  std::optional<Floats> input_scale, bias;
  std::optional<Ints> order;

  PackedMatrix(Number number, bool gated, Index experts, Index outputs, Index inputs, Index group,
               Array<const uint8_t, 1> packed, std::optional<Floats> scale, std::optional<Floats> biases,
               CodingFields coding, std::optional<Ints> columns)
      : matrix(describe_matrix(number, gated, experts, outputs, inputs, group,
                               std::apply([](auto... fields) { return Coding{fields...}; }, coding))),
        data(packed),
        input_scale(scale),
        bias(biases),
        order(columns) {
    const Index panels = experts * matrix.panels;
    const bool quantized = number == Number::int8 || number == Number::int4;
    require(Index(data.size()) == panels * matrix.panel_bytes, "packed weights have the wrong size");
    require(scale ? Index(scale->size()) == matrix.padded_inputs : !quantized, "input scale has the wrong size");
    require(!bias || Index(bias->size()) == panels * kPanel, "bias has the wrong size");
    if (order) {
      matrix.order = order->data();
      require(Index(order->size()) == experts * inputs && std::all_of(matrix.order, matrix.order + order->size(),
                                                                      [&](Index i) { return i >= 0 && i < inputs; }),
              "the order of inputs is out of range");
    }
    matrix.data = data.data();
    matrix.input_scale = scale ? scale->data() : nullptr;
    matrix.bias = bias ? bias->data() : nullptr;
  }
};

// A list of ops over fixed buffers. `run(rows)` computes the first `rows` rows of each, with the GIL released.
class Program {
 public:
  Program(const std::string& isa, bool invariant) : kernels_(kernels_for(isa)), invariant_(invariant) {}

  void run(Index rows) {
    require(rows >= 0 && rows <= capacity_, "more rows than the buffers hold");
    run_exclusively([&] {
      for (const auto& op : ops_) op(rows);
    });
  }

  void embed(Rows out, ByteRows table, Number number, Ints ids, float scale, bool accumulate) {
    require(width_of(out) > 0 && width_of(table) == width_of(out) * float_bytes(number), "table has the wrong width");
    const Embed op{per_row(out), keep_alive(table), number, per_row(ids), width_of(out), scale, accumulate};
    ops_.push_back([op, entries = Index(table.shape(0))](Index rows) {
      require(std::all_of(op.ids, op.ids + rows, [&](Index id) { return id >= 0 && id < entries; }), "id out of range");
    });
    add(kernels_.embed, op);
  }

  void norm(Rows out, Rows x, Floats weight, std::optional<Floats> bias, float eps, bool centred, Index group,
            bool accumulate) {
    const Index width = width_of(x);
    require(group >= 0 && (!group || width % group == 0), "groups do not divide the width");
    add(kernels_.norm, {per_row(out, width), per_row(x, width), vector(weight, width), vector(bias, width), width, eps,
                        centred, accumulate, group ? group : width});
  }

  void blend(Columns out, Columns x, std::optional<Columns> gate, Activation activation, float scale, bool accumulate) {
    const Index width = width_of(x);
    const bool one_gate = gate && width_of(*gate) == 1;
    add(kernels_.blend,
        {columns(out, width), columns(x, width), gate ? columns(*gate, one_gate ? 1 : width) : nullptr, width,
         out.stride(0), x.stride(0), gate ? gate->stride(0) : 0, one_gate, activation, scale, accumulate});
  }

  void linear(Columns out, Rows x, const PackedMatrix& packed, Activation activation, float scale, bool accumulate) {
    const Matrix m = hold_matrix(packed, 1);
    const bool unfused = m.gated && width_of(out) == 2 * m.outputs;
    add(kernels_.linear, {columns(out, m.outputs * (1 + unfused)), per_row(x, m.inputs), m, activation, scale,
                          accumulate, out.stride(0), unfused});
  }

  void linear_by_head(Rows out, Rows x, const PackedMatrix& packed) {
    const Matrix m = hold_matrix(packed, packed.matrix.experts);
    add(kernels_.linear_by_head, {per_row(out, m.experts * m.outputs), per_row(x, m.experts * m.inputs), m});
  }

  void moe(Rows out, Rows x, const PackedMatrix& router, const PackedMatrix& up, const PackedMatrix& down,
           Activation activation, Index top_k, RoutingFields fields, float scale, Rows router_input,
           std::optional<Array<int64_t, 1>> counts) {
    const Index experts = router.matrix.outputs;
    const auto& [sigmoid, normalize, groups, top_groups, bias, scales] = fields;
    require(top_groups >= 1 && top_groups <= groups && experts % groups == 0, "expert groups are out of range");
    require(top_k >= 1 && top_k <= experts / groups * top_groups, "top_k is out of range");
    require(down.matrix.inputs == up.matrix.outputs && (!counts || Index(counts->size()) == experts),
            "expert sizes disagree");
    const Routing routing{sigmoid, normalize, groups, top_groups, vector(bias, experts), vector(scales, experts)};
    add(kernels_.moe, {per_row(out, down.matrix.outputs), per_row(x, up.matrix.inputs), hold_matrix(router, 1),
                       hold_matrix(up, experts), hold_matrix(down, experts), activation, top_k, scale, routing,
                       per_row(router_input, router.matrix.inputs), counts ? keep_alive(*counts) : nullptr});
  }

  void rotary(Rows out, Array<const int32_t, 2> positions, Array<const float, 2> frequencies, float scale) {
    const Index count = width_of(frequencies), axes = width_of(positions);
    require(Index(frequencies.shape(0)) == axes, "positions and frequencies have different axes");
    add(kernels_.rotary, {per_row(out, 2 * count), per_row(positions), keep_alive(frequencies), count, scale, axes});
  }

  void rope(Rows qkv, std::optional<Rows> angles, std::optional<Floats> query_norm, std::optional<Floats> key_norm,
            std::optional<Floats> value_norm, float eps, HeadSizes sizes, std::optional<ByteRows> cache, Number number,
            std::optional<BatchArrays> batch) {
    const Heads heads = heads_of(sizes, qkv);
    const Index rope_dim = angles ? width_of(*angles) : 0;
    require(rope_dim % 2 == 0 && rope_dim <= heads.size, "rope rotates pairs of a head's columns");
    require(!cache || batch, "a cache needs a batch");
    add(kernels_.rope, {per_row(qkv), angles ? per_row(*angles) : nullptr, vector(query_norm, heads.size),
                        vector(key_norm, heads.size), eps, heads, cache ? cache_of(*cache, number, heads) : Cache{},
                        cache ? checked(*batch, *cache) : Batch{}, rope_dim, vector(value_norm, heads.size)});
  }

  void attention(Rows out, Rows qkv, HeadSizes sizes, ByteRows cache, Number number, BatchArrays batch, float scale,
                 Index window, std::optional<Floats> sinks, float cap, std::optional<Floats> slopes,
                 std::optional<Rows> distance_bias, std::optional<SparsityFields> pattern) {
    const Heads heads = heads_of(sizes, qkv);
    require(window >= 0 && cap >= 0, "window or cap is negative");
    const Index offsets = distance_bias ? width_of(*distance_bias) : 1;
    require(offsets % 2 == 1 && (!distance_bias || Index(distance_bias->shape(0)) == heads.queries),
            "distance_bias has the wrong shape");
    const auto [block, local, stride, offset, step] = pattern.value_or(SparsityFields{});
    require(!pattern || (is_small(block) && block % kPageTokens == 0 && local > 0 && is_small(stride) &&
                         is_small(offset + 1) && is_small(step + 1)),
            "the block-sparse pattern is out of range");
    const BlockSparsity sparsity{block, local, stride, offset, step};
    add(kernels_.attention,
        {per_row(out, heads.queries * heads.size), per_row(qkv), heads, cache_of(cache, number, heads),
         checked(batch, cache), scale, window, vector(sinks, heads.queries), 0, invariant_, cap,
         vector(slopes, heads.queries), distance_bias ? keep_alive(*distance_bias) : nullptr, offsets / 2, sparsity});
  }

  void encoder_attention(Rows out, Rows qkv, HeadSizes sizes, float scale, Ints starts, bool rounded) {
    const Heads heads = heads_of(sizes, qkv);
    const EncoderAttention op{
        per_row(out, heads.queries * heads.size), per_row(qkv), heads, scale, per_row(starts), rounded};
    ops_.push_back([op](Index rows) {
      for (Index row = 0; row < rows; row++)
        require(op.starts[row] == row || (row && op.starts[row] == op.starts[row - 1]),
                "sequences do not lie end to end");
    });
    add(kernels_.encoder_attention, op);
  }

  void latent_prepare(Rows queries, Rows x, HeadSizes sizes, const PackedMatrix& down, const PackedMatrix* query_up,
                      std::optional<Floats> query_norm, Floats latent_norm, float eps, Rows angles, ByteRows cache,
                      Number number, BatchArrays batch) {
    const auto [heads, rank, rope_dim] = sizes;
    require(is_small(heads) && is_small(rank) && is_small(rope_dim), "bad head sizes");
    const Index compressed = down.matrix.outputs - rank - rope_dim, nope_dim = width_of(queries) / heads - rope_dim;
    const Index query_width = heads * (nope_dim + rope_dim);
    require(rope_dim % 2 == 0 && nope_dim > 0 && bool(query_up) == bool(query_norm) &&
                (!query_up || query_up->matrix.inputs == compressed) &&
                (query_up ? query_up->matrix.outputs : compressed) == query_width,
            "latent sizes disagree");
    add(kernels_.latent_prepare,
        {per_row(queries, query_width), per_row(x, down.matrix.inputs), per_row(angles, rope_dim), hold_matrix(down, 1),
         query_up ? hold_matrix(*query_up, 1) : Matrix{}, vector(query_norm, compressed), vector(latent_norm, rank),
         eps, heads, rank, nope_dim, rope_dim, latents_of(cache, number, rank + rope_dim), checked(batch, cache)});
  }

  void latent_attention(Rows out, Rows queries, HeadSizes sizes, const PackedMatrix& expand, const PackedMatrix& absorb,
                        const PackedMatrix& values, Index expand_from, ByteRows cache, Number number, BatchArrays batch,
                        float scale) {
    const auto [heads, rank, rope_dim] = sizes;
    require(is_small(heads) && is_small(rank) && is_small(rope_dim), "bad head sizes");
    const Index nope_dim = absorb.matrix.inputs, value_size = values.matrix.outputs;
    require(absorb.matrix.outputs == rank && values.matrix.inputs == rank && expand.matrix.inputs == rank &&
                expand.matrix.outputs == heads * (nope_dim + value_size),
            "latent sizes disagree");
    add(kernels_.latent_attention,
        {per_row(out, heads * value_size), per_row(queries, heads * (nope_dim + rope_dim)), hold_matrix(expand, 1),
         hold_matrix(absorb, heads), hold_matrix(values, heads), expand_from, rope_dim,
         latents_of(cache, number, rank + rope_dim), checked(batch, cache), scale, invariant_});
  }

  void causal_conv(Rows out, Rows x, Array<const float, 2> weight, std::optional<Floats> bias, Rows state,
                   BatchArrays batch, bool silu) {
    const Index width = width_of(weight), taps = weight.shape(0);
    require(taps > 0 && width_of(state) == (taps - 1) * width, "the state has the wrong width");
    add(kernels_.causal_conv, {per_row(out, width), per_row(x, width), keep_alive(weight), vector(bias, width), width,
                               taps, keep_alive(state), with_slots(batch, state), silu});
  }

  void scan(Rows out, Rows qkv, Rows gates, RecurrenceFields rule, Rows state, BatchArrays batch) {
    const auto& [key_heads, heads, key_size, size, rates, bias, skip] = rule;
    require(is_small(key_heads) && is_small(heads) && is_small(key_size) && is_small(size) && heads % key_heads == 0,
            "bad head sizes");
    require(width_of(state) == heads * key_size * size, "the state has the wrong width");
    add(kernels_.scan, {per_row(out, heads * size), per_row(qkv, 2 * key_heads * key_size + heads * size),
                        per_row(gates, heads * (skip ? 1 : 2)), key_heads, heads, key_size, size, vector(rates, heads),
                        vector(bias, heads), vector(skip, heads), keep_alive(state), with_slots(batch, state)});
  }

  void channel_scan(Rows out, Rows queries, Rows keys, Rows values, Rows gates, Array<const float, 2> rates,
                    Floats skip, Rows state, BatchArrays batch) {
    const Index channels = width_of(rates), size = rates.shape(0);
    require(width_of(state) == size * channels, "the state has the wrong width");
    add(kernels_.channel_scan, {per_row(out, channels), per_row(queries, size), per_row(keys, size),
                                per_row(values, channels), per_row(gates, channels), keep_alive(rates),
                                vector(skip, channels), size, channels, keep_alive(state), with_slots(batch, state)});
  }

  void all_reduce(Rows out, Rows x, Array<uint8_t, 1> memory, Index rank, Index ranks, bool accumulate) {
    const SharedSum sum{keep_alive(memory), Index(memory.size()), rank, ranks};
    require(is_small(ranks) && rank >= 0 && rank < ranks, "rank out of range");
    require(sum.slot_floats() > 0 && uintptr_t(sum.memory) % 8 == 0, "shared memory is too small or unaligned");
    const Index width = width_of(x);
    ops_.push_back([=, to = per_row(out, width), from = per_row(x, width)](Index rows) {
      sum(to, from, rows * width, accumulate);
    });
  }

 private:
  template <class Op>
  void add(void (*kernel)(const Op&, Index), const Op& op) {
    ops_.push_back([kernel, op](Index rows) { kernel(op, rows); });
  }

  template <class A>
  typename A::Scalar* keep_alive(const A& array) {
    arrays_.emplace_back(array);
    return array.data();
  }

  template <class A>
  typename A::Scalar* per_row(const A& array) {
    capacity_ = std::min<Index>(capacity_, array.shape(0));
    return keep_alive(array);
  }

  float* per_row(const auto& array, Index width) {
    require(width > 0 && width_of(array) == width, "a buffer has the wrong width");
    return per_row(array);
  }

  float* columns(const Columns& array, Index width) {
    require(array.size() == 0 || width == 1 || array.stride(1) == 1, "columns are not adjacent");
    return per_row(array, width);
  }

  const float* vector(const std::optional<Floats>& array, Index size) {
    require(!array || Index(array->size()) == size, "a vector has the wrong size");
    return array ? keep_alive(*array) : nullptr;
  }

  Matrix hold_matrix(const PackedMatrix& packed, Index experts) {
    require(packed.matrix.experts == experts, "a matrix has the wrong number of experts");
    matrices_.push_back(packed);
    return packed.matrix;
  }

  static Heads heads_of(HeadSizes sizes, const Rows& qkv) {
    const auto [queries, keys, size] = sizes;
    require(keys > 0 && is_small(queries) && queries % keys == 0 && is_small(size), "bad head sizes");
    require(width_of(qkv) == (queries + 2 * keys) * size, "qkv has the wrong width");
    return {queries, keys, size};
  }

  Cache cache_of(const ByteRows& pages, Number number, Heads heads) {
    require(width_of(pages) == heads.keys * head_page_bytes(heads.size, cache_bytes(number)),
            "pages have the wrong size");
    return {keep_alive(pages), number};
  }

  Cache latents_of(const ByteRows& pages, Number number, Index size) {
    require(width_of(pages) == page_bytes(round_up(size, 16), cache_bytes(number)), "pages have the wrong size");
    return {keep_alive(pages), number};
  }

  Batch batch_of(const BatchArrays& arrays) {
    const auto& [positions, tables, pages, reach, slots, unread] = arrays;
    return {per_row(positions),
            per_row(tables),
            keep_alive(pages),
            reach ? per_row(*reach) : nullptr,
            slots ? per_row(*slots) : nullptr,
            unread ? per_row(*unread) : nullptr};
  }

  Batch with_slots(const BatchArrays& arrays, const Rows& state) {
    const Batch batch = batch_of(arrays);
    require(std::get<4>(arrays).has_value(), "recurrent state needs slots");
    ops_.push_back([batch, count = Index(state.shape(0))](Index rows) {
      require(std::all_of(batch.slots, batch.slots + rows, [&](Index slot) { return slot >= 0 && slot < count; }),
              "slot out of range");
    });
    return batch;
  }

  Batch checked(const BatchArrays& arrays, const ByteRows& cache) {
    const Batch batch = batch_of(arrays);
    const Index entries = std::get<2>(arrays).size(), page_count = cache.shape(0);
    // No op writes a batch, so one check serves all the layers that share it.
    if (!checked_.emplace(batch.positions, batch.tables, batch.pages, batch.reach, entries, page_count).second)
      return batch;
    ops_.push_back([=](Index rows) {
      const int32_t* reach = batch.reach ? batch.reach : batch.positions;
      for (Index row = 0, table = -1, seen = 0; row < rows; row++) {
        if (batch.tables[row] != table) seen = table = batch.tables[row];
        const Index end = table + std::max(batch.positions[row], reach[row]) / kPageTokens + 1;
        require(table >= 0 && batch.positions[row] >= 0 && reach[row] >= 0 && end <= entries, "position out of range");
        for (; seen < end; seen++)
          require(batch.pages[seen] >= 0 && batch.pages[seen] < page_count, "page out of range");
      }
    });
    return batch;
  }

  const Kernels& kernels_;
  const bool invariant_;
  std::vector<std::function<void(Index)>> ops_;
  std::vector<nb::ndarray<nb::ro>> arrays_;
  std::vector<PackedMatrix> matrices_;
  std::set<std::tuple<const int32_t*, const int32_t*, const int32_t*, const int32_t*, Index, Index>> checked_;
  Index capacity_ = std::numeric_limits<Index>::max();
};

}  // namespace
}  // namespace treadle
