// The Python bindings of the kernels.
#include <pthread.h>

#include "program.h"

using namespace treadle;

namespace {

// The fields of backends.sampling.SampleInput.
using SampleFields = std::tuple<double, Index, double, double, double, float, std::vector<Index>, std::vector<Index>,
                                std::vector<float>, std::optional<Ints>>;

SampleRow edit_logits(const SampleFields& fields, float* logits, Index vocabulary) {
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
                                              const std::vector<SampleFields>& fields) {
  const Kernels& kernels = kernels_for(isa);
  const Index vocabulary = width_of(logits);
  require(fields.size() == logits.shape(0), "expected one draw for each row");
  std::vector<SampleRow> draws;
  for (const SampleFields& row : fields)
    draws.push_back(edit_logits(row, logits.data() + draws.size() * vocabulary, vocabulary));
  run_exclusively([&] { kernels.sample({logits.data(), vocabulary, draws.data()}, draws.size()); });
  std::vector<std::pair<int32_t, float>> results;
  for (const SampleRow& draw : draws) results.emplace_back(draw.token, draw.certainty);
  return results;
}

}  // namespace

NB_MODULE(_native, module) {
  const auto unlock = [] { op_mutex.unlock(); };
  pthread_atfork([] { op_mutex.lock(); }, unlock, unlock);  // or a child could inherit it locked
  nb::set_leak_warnings(false);                             // a model may be alive when the interpreter exits
  // A converted array would be a copy, and an op would write to the copy.
  const auto exact = nb::arg().noconvert();
  const auto optional = nb::arg().noconvert().none();
  const auto any = nb::arg();

  nb::enum_<Number>(module, "Number")
      .value("float32", Number::float32)
      .value("bfloat16", Number::bfloat16)
      .value("float16", Number::float16)
      .value("int8", Number::int8)
      .value("int4", Number::int4)
      .value("fine", Number::fine)
      .value("fp8", Number::fp8)
      .value("fp8_e5m2", Number::fp8_e5m2);
  nb::enum_<Levels>(module, "Levels")
      .value("integer", Levels::integer)
      .value("fp4", Levels::fp4)
      .value("fp8", Levels::fp8)
      .value("natural", Levels::natural)
      .value("iq4", Levels::iq4)
      .value("nf4", Levels::nf4)
      .value("bnb_fp4", Levels::bnb_fp4);
  nb::enum_<Activation>(module, "Activation")
      .value("none", Activation::none)
      .value("silu", Activation::silu)
      .value("gelu", Activation::gelu)
      .value("gelu_tanh", Activation::gelu_tanh)
      .value("relu", Activation::relu)
      .value("quick_gelu", Activation::quick_gelu)
      .value("sigmoid", Activation::sigmoid)
      .value("tanh", Activation::tanh)
      .value("clamped_silu", Activation::clamped_silu)
      .value("gegelu", Activation::gegelu);
  nb::class_<PackedMatrix>(module, "Matrix")
      .def(nb::init<Number, bool, Index, Index, Index, Index, Array<const uint8_t, 1>, std::optional<Floats>,
                    std::optional<Floats>, CodingFields, std::optional<Ints>>(),
           any, any, any, any, any, any, exact, optional, optional, any, optional);
  nb::class_<Program>(module, "Program")
      .def(nb::init<const std::string&, bool>())
      .def("run", &Program::run)
      .def("embed", &Program::embed, exact, exact, any, exact, any, any)
      .def("norm", &Program::norm, exact, exact, exact, optional, any, any, any, any)
      .def("blend", &Program::blend, exact, exact, optional, any, any, any)
      .def("linear", &Program::linear, exact, exact, any, any, any, any)
      .def("linear_by_head", &Program::linear_by_head, exact, exact, any)
      .def("moe", &Program::moe, exact, exact, any, any, any, any, any, exact, any, exact, optional)
      .def("rotary", &Program::rotary, exact, exact, exact, any)
      .def("rope", &Program::rope, exact, optional, optional, optional, optional, any, any, optional, any, optional)
      .def("attention", &Program::attention, exact, exact, any, exact, any, exact, any, any, optional, any, optional,
           optional, nb::arg().none())
      .def("encoder_attention", &Program::encoder_attention, exact, exact, any, any, exact, any)
      .def("latent_prepare", &Program::latent_prepare, exact, exact, any, any, optional, optional, exact, any, exact,
           exact, any, exact)
      .def("latent_attention", &Program::latent_attention, exact, exact, any, any, any, any, any, exact, any, exact,
           any)
      .def("causal_conv", &Program::causal_conv, exact, exact, exact, optional, exact, exact, any)
      .def("scan", &Program::scan, exact, exact, exact, exact, exact, exact)
      .def("channel_scan", &Program::channel_scan, exact, exact, exact, exact, exact, exact, exact, exact, exact)
      .def("all_reduce", &Program::all_reduce, exact, exact, exact, any, any, any);

  module.def("sample", &sample);
  module.def("read_memory", [](const std::string& isa, Array<const uint8_t, 1> data) {
    return run_exclusively([&] { return kernels_for(isa).read_memory(data.data(), data.size()); });
  });
  module.def("multiply_in_cache", [](const std::string& isa, Number number) {
    return run_exclusively([&] { return kernels_for(isa).multiply_in_cache(number); });
  });
  module.def("set_thread_count", &set_thread_count);
  module.def("instruction_sets", [] {
    std::vector<std::pair<std::string, bool>> sets;
    for (const Isa* isa = instruction_sets(); isa->name; isa++) sets.emplace_back(isa->name, isa->kernels != nullptr);
    return sets;
  });
}
