#include "ops.h"

#include <stdexcept>

#if defined(__x86_64__)
#include <cpuid.h>
#endif
#if defined(__linux__)
#include <sys/auxv.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__APPLE__)
#include <sys/sysctl.h>
#endif

namespace treadle {

static bool can_expand(Coding coding, Number number) {
  if (coding.bits == 0) return number < Number::fine;
  if (coding.group < 16 || coding.group % 16 || coding.group > 1 << 22) return false;
  const bool has_fractions = is_looked_up(coding.levels) && coding.levels != Levels::iq4;
  if (coding.superblocks && (kSuperblock % coding.group || has_fractions)) return false;
  if (coding.levels == Levels::fp8)
    return coding.bits == 8 && (number == Number::float32 || number == Number::bfloat16);
  const bool looked_up = is_looked_up(coding.levels);
  return (looked_up ? coding.bits == 4 : coding.bits >= 2 && coding.bits <= 8 && coding.bits != 7) &&
         (number == Number::float32 || number == Number::fine);
}

Matrix describe_matrix(Number number, bool gated, Index experts, Index outputs, Index inputs, Index group,
                       Coding coding) {
  constexpr Index kMaximum = 1 << 22;  // keeps every product of sizes far from overflow
  if (experts < 1 || experts > 4096 || outputs < 1 || outputs > kMaximum || inputs < 1 || inputs > kMaximum)
    throw std::invalid_argument("a matrix size is out of range");
  Matrix m{nullptr, nullptr, nullptr, number, gated,  experts, outputs, inputs, group, round_up(inputs, kBlock),
           0,       0,       coding,  0,      nullptr};
  m.panels = ceil_div(outputs, gated ? kPanel / 2 : kPanel);
  if (number == Number::int8 || number == Number::int4) {
    if (group < kBlock || group > (number == Number::int4 ? kBlock : kMaxGroup) || group % kBlock ||
        m.padded_inputs % group)
      throw std::invalid_argument("unsupported quantization group");
    m.panel_bytes = m.padded_inputs / group * kPanel * (number == Number::int8 ? group + 2 : group / 2 + 4);
  } else if (number == Number::fine) {
    m.group = coding.group % 32 ? 16 : 32;
    m.panel_bytes = m.padded_inputs / m.group * kPanel * (m.group + 2 * sizeof(float));
  } else {
    m.group = m.padded_inputs;
    m.panel_bytes = m.padded_inputs * kPanel * (number == Number::float32 ? 4 : 2);
  }
  m.expanded_bytes = m.panel_bytes;
  if (!can_expand(coding, number)) throw std::invalid_argument("unsupported coding");
  if (coding.bits) {
    const Index header_bytes = ceil_div(m.padded_inputs, coding.group) * multiple_bytes(coding);
    m.panel_bytes = kPanel * (factor_bytes(coding, m.padded_inputs) + header_bytes + m.padded_inputs * coding.bits / 8);
  }
  return m;
}

#define TREADLE_DECLARE(isa)    \
  namespace isa {               \
  extern const Kernels kernels; \
  }
#define TREADLE_ISA_ENTRY(isa, runs) \
  Isa { #isa, (runs) ? &isa::kernels : nullptr }

TREADLE_DECLARE(generic)

#if defined(TREADLE_EMULATED)
TREADLE_DECLARE(avx_vnni)
TREADLE_DECLARE(avx512_bf16)
TREADLE_DECLARE(amx)

const Isa* instruction_sets() {
  static const Isa sets[] = {
      TREADLE_ISA_ENTRY(avx_vnni, true), TREADLE_ISA_ENTRY(avx512_bf16, true), TREADLE_ISA_ENTRY(amx, true), {}};
  return sets;
}

#elif defined(__x86_64__)
TREADLE_DECLARE(avx2)
TREADLE_DECLARE(avx_vnni)
TREADLE_DECLARE(avx512_bw)
TREADLE_DECLARE(avx512)
TREADLE_DECLARE(avx512_bf16)
TREADLE_DECLARE(amx)

// Linux saves the tile registers only for a process that asks.
static bool request_amx() {
#if defined(__linux__)
  constexpr int kRequestPermission = 0x1023, kTileData = 18, kBfloatTilesAndBytes = 1 << 22 | 1 << 24 | 1 << 25;
  unsigned a, b, c, d = 0;
  __get_cpuid_count(7, 0, &a, &b, &c, &d);
  return (d & kBfloatTilesAndBytes) == kBfloatTilesAndBytes &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

static const Isa* detect() {
  // The builtin also checks that the system saves the wider registers; older compilers lack the newer names.
  unsigned a = 0, b, c, d;
  __get_cpuid_count(7, 1, &a, &b, &c, &d);
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool has_avx512_bw =
      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq");
  const bool has_avx512 = has_avx512_bw && __builtin_cpu_supports("avx512vnni");
  static const Isa sets[] = {TREADLE_ISA_ENTRY(generic, true),
                             TREADLE_ISA_ENTRY(avx2, has_avx2),
                             TREADLE_ISA_ENTRY(avx_vnni, has_avx2 && (a >> 4 & 1)),
                             TREADLE_ISA_ENTRY(avx512_bw, has_avx512_bw),
                             TREADLE_ISA_ENTRY(avx512, has_avx512),
                             TREADLE_ISA_ENTRY(avx512_bf16, has_avx512 && (a >> 5 & 1)),
                             TREADLE_ISA_ENTRY(amx, has_avx512 && (a >> 5 & 1) && request_amx()),
                             {}};
  return sets;
}

// Once, because in a virtual machine each cpuid traps to the hypervisor.
const Isa* instruction_sets() {
  static const Isa* sets = detect();
  return sets;
}

#elif defined(__aarch64__)
TREADLE_DECLARE(neon)
TREADLE_DECLARE(neon_i8mm)

#if defined(__APPLE__)
static bool has_feature(const char* name) {
  int value = 0;
  size_t size = sizeof value;
  return sysctlbyname(name, &value, &size, nullptr, 0) == 0 && value;
}
static bool has_dot() { return true; }  // every Mac has it, but macOS 11 has no name to ask for it by
static bool has_i8mm() { return has_feature("hw.optional.arm.FEAT_I8MM") && has_feature("hw.optional.arm.FEAT_BF16"); }
#else
static bool has_dot() { return getauxval(AT_HWCAP) & HWCAP_ASIMDDP; }
static bool has_i8mm() { return getauxval(AT_HWCAP2) & HWCAP2_I8MM && getauxval(AT_HWCAP2) & HWCAP2_BF16; }
#endif

const Isa* instruction_sets() {
  static const Isa sets[] = {TREADLE_ISA_ENTRY(generic, true),
                             TREADLE_ISA_ENTRY(neon, has_dot()),
                             TREADLE_ISA_ENTRY(neon_i8mm, has_dot() && has_i8mm()),
                             {}};
  return sets;
}

#elif defined(TREADLE_HAS_VSX)
TREADLE_DECLARE(vsx)

const Isa* instruction_sets() {
  constexpr unsigned long kVsx = 0x80, kPower9 = 0x800000;
  static const Isa sets[] = {TREADLE_ISA_ENTRY(generic, true),
                             TREADLE_ISA_ENTRY(vsx, getauxval(AT_HWCAP) & kVsx && getauxval(AT_HWCAP2) & kPower9),
                             {}};
  return sets;
}

#elif defined(TREADLE_HAS_VXE)
TREADLE_DECLARE(vxe)

const Isa* instruction_sets() {
  constexpr unsigned long kVxe = 1 << 13;
  static const Isa sets[] = {TREADLE_ISA_ENTRY(generic, true), TREADLE_ISA_ENTRY(vxe, getauxval(AT_HWCAP) & kVxe), {}};
  return sets;
}

#elif defined(TREADLE_HAS_RVV)
TREADLE_DECLARE(rvv)
TREADLE_DECLARE(rvv256)

// The length of a vector register, or 0 without version 1.0 of the extension. Some boards report its draft 0.7.1 under
// the same letter. The draft has no `ta` and `ma` settings, and answers a request for them with a length of 0.
[[gnu::noinline]] static Index vector_bits() {
  if (!(getauxval(AT_HWCAP) >> ('V' - 'A') & 1)) return 0;
  Index bytes;
  asm volatile(".option push\n.option arch, +v\nvsetvli %0, zero, e8, m1, ta, ma\n.option pop" : "=r"(bytes));
  return bytes * 8;
}

const Isa* instruction_sets() {
  static const Isa sets[] = {TREADLE_ISA_ENTRY(generic, true),
                             TREADLE_ISA_ENTRY(rvv, vector_bits() >= 128),
                             TREADLE_ISA_ENTRY(rvv256, vector_bits() >= 256),
                             {}};
  return sets;
}

#else
const Isa* instruction_sets() {
  static const Isa sets[] = {TREADLE_ISA_ENTRY(generic, true), {}};
  return sets;
}
#endif

}  // namespace treadle
