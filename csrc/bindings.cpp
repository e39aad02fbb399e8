// The Python face of the kernels. Every shape is checked when an op is recorded, and every index when it runs.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <pthread.h>

#include <algorithm>
#include <functional>
#include <limits>
#include <mutex>
#include <stdexcept>
#include <utility>

#include "ops.h"
#include "threads.h"

namespace nb = nanobind;
using namespace treadle;

namespace {

template <class T, size_t kDimensions>
using Array = nb::ndarray<T, nb::ndim<kDimensions>, nb::c_contig, nb::device::cpu>;
using Rows = Array<float, 2>;
using Columns = nb::ndarray<float, nb::ndim<2>, nb::device::cpu>;  // some columns of Rows
using Floats = Array<const float, 1>;
using Ints = Array<const int32_t, 1>;
using ByteRows = Array<uint8_t, 2>;
using HeadSizes = std::tuple<Index, Index, Index>;
using BatchArrays = std::tuple<Ints, Ints, Ints>;

std::mutex one_op_at_a_time;

auto alone(const auto& work) {
  nb::gil_scoped_release released;
  std::lock_guard lock(one_op_at_a_time);
  return work();
}

void require(bool holds, const char* complaint) {
  if (!holds) throw std::invalid_argument(complaint);
}

Index width_of(const auto& array) { return array.shape(1); }

Index float_bytes(Number number) {
  require(number != Number::int8 && number != Number::int4, "expected a float format");
  return number == Number::float32 ? 4 : 2;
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

  PackedMatrix(Number number, bool gated, Index experts, Index outputs, Index inputs, Index group,
               Array<const uint8_t, 1> packed, std::optional<Floats> scale, std::optional<Floats> biases)
      : matrix(describe_matrix(number, gated, experts, outputs, inputs, group)),
        data(packed),
        input_scale(scale),
        bias(biases) {
    const Index panels = experts * matrix.panels;
    const bool quantized = number == Number::int8 || number == Number::int4;
    require(Index(data.size()) == panels * matrix.panel_bytes, "packed weights have the wrong size");
    require(!quantized || (scale && Index(scale->size()) == matrix.padded_inputs), "input scale has the wrong size");
    require(!bias || Index(bias->size()) == panels * kPanel, "bias has the wrong size");
    matrix.data = data.data();
    matrix.input_scale = scale ? scale->data() : nullptr;
    matrix.bias = bias ? bias->data() : nullptr;
  }
};

// A list of ops over fixed buffers. `run(rows)` computes the first `rows` rows of each, with the GIL released.
class Program {
 public:
  explicit Program(const std::string& isa) : kernels_(kernels_for(isa)) {}

  void run(Index rows) {
    require(rows >= 0 && rows <= capacity_, "more rows than the buffers hold");
    alone([&] {
      for (const auto& op : ops_) op(rows);
    });
  }

  void embed(Rows out, ByteRows table, Number number, Ints ids, float scale) {
    require(width_of(out) > 0 && width_of(table) == width_of(out) * float_bytes(number), "table has the wrong width");
    const Embed op{per_row(out), hold(table), number, per_row(ids), width_of(out), scale};
    ops_.push_back([op, entries = Index(table.shape(0))](Index rows) {
      require(std::all_of(op.ids, op.ids + rows, [&](Index id) { return id >= 0 && id < entries; }), "id out of range");
    });
    add(kernels_.embed, op);
  }

  void norm(Rows out, Rows x, Floats weight, std::optional<Floats> bias, float eps, bool centred) {
    const Index width = width_of(x);
    add(kernels_.norm,
        {per_row(out, width), per_row(x, width), vector(weight, width), vector(bias, width), width, eps, centred});
  }

  void linear(Columns out, Rows x, const PackedMatrix& packed, Activation activation, float scale, bool accumulate) {
    const Matrix m = hold_matrix(packed, 1);
    require(out.size() == 0 || m.outputs == 1 || out.stride(1) == 1, "output columns are not adjacent");
    add(kernels_.linear,
        {per_row(out, m.outputs), per_row(x, m.inputs), m, activation, scale, accumulate, out.stride(0)});
  }

  void moe(Rows out, Rows x, const PackedMatrix& router, const PackedMatrix& up, const PackedMatrix& down,
           Activation activation, Index top_k, float scale) {
    const Index experts = router.matrix.outputs;
    require(top_k >= 1 && top_k <= experts, "top_k is out of range");
    require(up.matrix.inputs == router.matrix.inputs && down.matrix.inputs == up.matrix.outputs,
            "expert sizes disagree");
    add(kernels_.moe, {per_row(out, down.matrix.outputs), per_row(x, up.matrix.inputs), hold_matrix(router, 1),
                       hold_matrix(up, experts), hold_matrix(down, experts), activation, top_k, scale});
  }

  void rotary(Rows out, Ints positions, Floats frequencies, float scale) {
    const Index count = frequencies.size();
    add(kernels_.rotary, {per_row(out, 2 * count), per_row(positions), hold(frequencies), count, scale});
  }

  void rope(Rows qkv, std::optional<Rows> angles, std::optional<Floats> query_norm, std::optional<Floats> key_norm,
            float eps, HeadSizes sizes, ByteRows cache, Number number, BatchArrays batch) {
    const Heads heads = heads_of(sizes, qkv);
    require(!angles || heads.size % 2 == 0, "rope needs an even head size");
    add(kernels_.rope,
        {per_row(qkv), angles ? per_row(*angles, heads.size) : nullptr, vector(query_norm, heads.size),
         vector(key_norm, heads.size), eps, heads, cache_of(cache, number, heads), checked(batch, cache)});
  }

  void attention(Rows out, Rows qkv, HeadSizes sizes, ByteRows cache, Number number, BatchArrays batch, float scale,
                 Index window) {
    const Heads heads = heads_of(sizes, qkv);
    require(window >= 0, "window is negative");
    add(kernels_.attention, {per_row(out, heads.queries * heads.size), per_row(qkv), heads,
                             cache_of(cache, number, heads), checked(batch, cache), scale, window});
  }

  void encoder_attention(Rows out, Rows qkv, HeadSizes sizes, float scale, Index length) {
    const Heads heads = heads_of(sizes, qkv);
    ops_.push_back([length](Index rows) { require(length > 0 && rows % length == 0, "rows are not whole sequences"); });
    add(kernels_.encoder_attention, {per_row(out, heads.queries * heads.size), per_row(qkv), heads, scale, length});
  }

 private:
  template <class Op>
  void add(void (*kernel)(const Op&, Index), const Op& op) {
    ops_.push_back([kernel, op](Index rows) { kernel(op, rows); });
  }

  template <class A>
  typename A::Scalar* hold(const A& array) {
    held_.emplace_back(array);
    return array.data();
  }

  template <class A>
  typename A::Scalar* per_row(const A& array) {
    capacity_ = std::min<Index>(capacity_, array.shape(0));
    return hold(array);
  }

  float* per_row(const auto& array, Index width) {
    require(width > 0 && width_of(array) == width, "a buffer has the wrong width");
    return per_row(array);
  }

  const float* vector(const std::optional<Floats>& array, Index size) {
    require(!array || Index(array->size()) == size, "a vector has the wrong size");
    return array ? hold(*array) : nullptr;
  }

  Matrix hold_matrix(const PackedMatrix& packed, Index experts) {
    require(packed.matrix.experts == experts, "a matrix has the wrong number of experts");
    matrices_.push_back(packed);
    return packed.matrix;
  }

  static Heads heads_of(HeadSizes sizes, const Rows& qkv) {
    const auto [queries, keys, size] = sizes;
    require(keys > 0 && queries > 0 && queries <= 4096 && queries % keys == 0 && size > 0 && size <= 4096,
            "bad head sizes");
    require(width_of(qkv) == (queries + 2 * keys) * size, "qkv has the wrong width");
    return {queries, keys, size};
  }

  Cache cache_of(const ByteRows& pages, Number number, Heads heads) {
    require(width_of(pages) == heads.keys * head_page_elements(heads.size) * float_bytes(number),
            "pages have the wrong size");
    return {hold(pages), number};
  }

  Batch checked(const BatchArrays& arrays, const ByteRows& cache) {
    const auto& [positions, tables, pages] = arrays;
    const Batch batch{per_row(positions), per_row(tables), hold(pages)};
    const Index entries = pages.size(), page_count = cache.shape(0);
    // No op writes a batch, so one check serves all the layers that share it.
    const auto signature = std::tuple(batch.positions, batch.tables, batch.pages, entries, page_count);
    if (std::exchange(last_checked_, signature) == signature) return batch;
    ops_.push_back([=](Index rows) {
      for (Index row = 0, table = -1, seen = 0; row < rows; row++) {
        if (batch.tables[row] != table) seen = table = batch.tables[row];
        const Index end = table + batch.positions[row] / kPageTokens + 1;
        require(table >= 0 && batch.positions[row] >= 0 && end <= entries, "position out of range");
        for (; seen < end; seen++)
          require(batch.pages[seen] >= 0 && batch.pages[seen] < page_count, "page out of range");
      }
    });
    return batch;
  }

  const Kernels& kernels_;
  std::vector<std::function<void(Index)>> ops_;
  std::vector<nb::ndarray<nb::ro>> held_;
  std::vector<PackedMatrix> matrices_;
  std::tuple<const int32_t*, const int32_t*, const int32_t*, Index, Index> last_checked_{};
  Index capacity_ = std::numeric_limits<Index>::max();
};

// The fields of backends.sampling.Draw.
using DrawFields = std::tuple<double, Index, double, double, double, float, std::vector<Index>, std::vector<Index>,
                              std::vector<float>, std::optional<Ints>>;

Draw edit_logits(const DrawFields& fields, float* logits, Index vocabulary) {
  const auto& [temperature, top_k, top_p, min_p, uniform, penalty, repeated, bias_ids, bias, mask] = fields;
  require(temperature >= 0 && top_p >= 0 && min_p <= 1 && uniform >= 0 && uniform < 1,
          "a sampling option is out of range");
  require(bias.size() == bias_ids.size() && (!mask || Index(mask->size()) * 32 >= vocabulary),
          "bias or mask has the wrong size");
  const auto logit = [&](Index id) -> float& {
    require(id >= 0 && id < vocabulary, "id out of range");
    return logits[id];
  };
  for (Index id : repeated) logit(id) *= logit(id) < 0 ? penalty : 1 / penalty;
  for (size_t i = 0; i < bias.size(); i++) logit(bias_ids[i]) += bias[i];
  return {float(std::min(temperature, 1e30)),
          float(top_p),
          float(min_p),
          top_k,
          uniform,
          mask ? reinterpret_cast<const uint32_t*>(mask->data()) : nullptr,
          -1,
          0};
}

std::vector<std::pair<int32_t, float>> sample(const std::string& isa, Rows logits,
                                              const std::vector<DrawFields>& fields) {
  const Kernels& kernels = kernels_for(isa);
  const Index vocabulary = width_of(logits);
  require(fields.size() == logits.shape(0), "expected one draw for each row");
  std::vector<Draw> draws;
  for (const DrawFields& row : fields)
    draws.push_back(edit_logits(row, logits.data() + draws.size() * vocabulary, vocabulary));
  alone([&] { kernels.sample({logits.data(), vocabulary, draws.data()}, draws.size()); });
  std::vector<std::pair<int32_t, float>> results;
  for (const Draw& draw : draws) results.emplace_back(draw.token, draw.certainty);
  return results;
}

}  // namespace

NB_MODULE(_native, module) {
  const auto unlock = [] { one_op_at_a_time.unlock(); };
  pthread_atfork([] { one_op_at_a_time.lock(); }, unlock, unlock);  // or a child could inherit it locked
  nb::set_leak_warnings(false);                                     // a model may be alive when the interpreter exits
  // A converted array would be a copy, and an op would write to the copy.
  const auto exact = nb::arg().noconvert();
  const auto optional = nb::arg().noconvert().none();
  const auto any = nb::arg();

  nb::enum_<Number>(module, "Number")
      .value("float32", Number::float32)
      .value("bfloat16", Number::bfloat16)
      .value("float16", Number::float16)
      .value("int8", Number::int8)
      .value("int4", Number::int4);
  nb::enum_<Activation>(module, "Activation")
      .value("none", Activation::none)
      .value("silu", Activation::silu)
      .value("gelu", Activation::gelu)
      .value("gelu_tanh", Activation::gelu_tanh)
      .value("relu", Activation::relu);
  nb::class_<PackedMatrix>(module, "Matrix")
      .def(nb::init<Number, bool, Index, Index, Index, Index, Array<const uint8_t, 1>, std::optional<Floats>,
                    std::optional<Floats>>(),
           any, any, any, any, any, any, exact, optional, optional);
  nb::class_<Program>(module, "Program")
      .def(nb::init<const std::string&>())
      .def("run", &Program::run)
      .def("embed", &Program::embed, exact, exact, any, exact, any)
      .def("norm", &Program::norm, exact, exact, exact, optional, any, any)
      .def("linear", &Program::linear, exact, exact, any, any, any, any)
      .def("moe", &Program::moe, exact, exact, any, any, any, any, any, any)
      .def("rotary", &Program::rotary, exact, exact, exact, any)
      .def("rope", &Program::rope, exact, optional, optional, optional, any, any, exact, any, exact)
      .def("attention", &Program::attention, exact, exact, any, exact, any, exact, any, any)
      .def("encoder_attention", &Program::encoder_attention, exact, exact, any, any, any);

  module.def("sample", &sample);
  module.def("read_memory", [](const std::string& isa, Array<const uint8_t, 1> data) {
    return alone([&] { return kernels_for(isa).read_memory(data.data(), data.size()); });
  });
  module.def("multiply_in_cache", [](const std::string& isa, Number number) {
    return alone([&] { return kernels_for(isa).multiply_in_cache(number); });
  });
  module.def("set_thread_count", &set_thread_count);
  module.def("instruction_sets", [] {
    std::vector<std::pair<std::string, bool>> sets;
    for (const Isa* isa = instruction_sets(); isa->name; isa++) sets.emplace_back(isa->name, isa->kernels != nullptr);
    return sets;
  });
}
