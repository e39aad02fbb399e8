#include "ops.h"

#include <stdexcept>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace treadle {

Matrix describe_matrix(Number number, bool gated, Index experts, Index outputs, Index inputs, Index group) {
  constexpr Index kMost = 1 << 22;  // keeps every product of sizes far from overflow
  if (experts < 1 || experts > 4096 || outputs < 1 || outputs > kMost || inputs < 1 || inputs > kMost)
    throw std::invalid_argument("a matrix size is out of range");
  Matrix m{nullptr, nullptr, nullptr, number, gated, experts, outputs, inputs, group, round_up(inputs, kBlock), 0, 0};
  m.panels = ceil_div(outputs, gated ? kPanel / 2 : kPanel);
  if (number == Number::int8 || number == Number::int4) {
    if (group < kBlock || group > (number == Number::int4 ? kBlock : kMaxGroup) || group % kBlock ||
        m.padded_inputs % group)
      throw std::invalid_argument("unsupported quantization group");
    m.panel_bytes = m.padded_inputs / group * kPanel * (number == Number::int8 ? group + 2 : group / 2 + 4);
  } else {
    m.group = m.padded_inputs;
    m.panel_bytes = m.padded_inputs * kPanel * (number == Number::float32 ? 4 : 2);
  }
  return m;
}

#define TREADLE_DECLARE(isa) \
  namespace isa {            \
  extern const Kernels kernels; \
  }
#define TREADLE_OFFER(isa, runs) Isa{#isa, (runs) ? &isa::kernels : nullptr}

TREADLE_DECLARE(generic)

#if defined(__x86_64__)
TREADLE_DECLARE(avx2)
TREADLE_DECLARE(avx_vnni)
TREADLE_DECLARE(avx512)
TREADLE_DECLARE(avx512_bf16)

const Isa* instruction_sets() {
  // The builtin also checks that the system saves the wider registers; older compilers lack the newer names.
  unsigned a = 0, b, c, d;
  __get_cpuid_count(7, 1, &a, &b, &c, &d);
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool has_avx512 = __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl") &&
                          __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vnni");
  static const Isa sets[] = {TREADLE_OFFER(generic, true),
                             TREADLE_OFFER(avx2, has_avx2),
                             TREADLE_OFFER(avx_vnni, has_avx2 && (a >> 4 & 1)),
                             TREADLE_OFFER(avx512, has_avx512),
                             TREADLE_OFFER(avx512_bf16, has_avx512 && (a >> 5 & 1)),
                             {}};
  return sets;
}

#elif defined(__aarch64__)
TREADLE_DECLARE(neon)

const Isa* instruction_sets() {
#if defined(__linux__)
  const bool has_dot = getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#else
  const bool has_dot = true;  // every Apple processor that runs macOS
#endif
  static const Isa sets[] = {TREADLE_OFFER(generic, true), TREADLE_OFFER(neon, has_dot), {}};
  return sets;
}

#else
const Isa* instruction_sets() {
  static const Isa sets[] = {TREADLE_OFFER(generic, true), {}};
  return sets;
}
#endif

}  // namespace treadle
