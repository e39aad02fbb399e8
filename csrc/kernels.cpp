// Compiled once for each instruction set, into the namespace TREADLE_ISA.
//
// The linker keeps one copy of each template instance, whichever flags it was built with. So kernels use from the
// standard library only what always inlines, or what takes a type from this namespace.
#include <algorithm>
#include <bit>
#include <cstring>
#include <type_traits>

#if defined(TREADLE_EMULATED)
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#elif defined(TREADLE_AVX2) || defined(TREADLE_AVX512)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#elif defined(TREADLE_RVV)
#include <riscv_vector.h>
#endif

#include "ops.h"
#include "threads.h"

namespace treadle::TREADLE_ISA {
namespace {

#include "simd/vector.h"
#include "simd/convert.h"
#include "simd/bytes.h"
#include "simd/math.h"
#include "simd/dot.h"

#include "kernels/rowwise.h"
#include "kernels/codecs.h"
#include "kernels/inputs.h"
#include "kernels/fine_inputs.h"
#include "kernels/tile.h"
#if defined(TREADLE_AVX2) || defined(TREADLE_AVX512)
#include "kernels/fine_tile.h"
#endif
#if defined(TREADLE_AMX)
#include "simd/amx.h"
#include "kernels/amx.h"
#include "kernels/amx_fine.h"
#endif
#include "kernels/coded.h"
#include "kernels/expand.h"
#include "kernels/matmul.h"
#include "kernels/moe.h"
#include "kernels/rope.h"
#include "kernels/latent.h"
#include "kernels/int8_attention.h"
#include "kernels/attention.h"
#include "kernels/latent_attention.h"
#include "kernels/recurrent.h"
#include "kernels/channel_scan.h"
#include "kernels/sample.h"
#include "kernels/limits.h"

}  // namespace

extern const Kernels kernels{embed,          norm,
                             blend,          linear,
                             linear_by_head, moe,
                             rotary,         rope,
                             attention,      encoder_attention,
                             latent_prepare, latent_attention,
                             causal_conv,    scan,
                             channel_scan,   sample,
                             read_memory,    multiply_in_cache};

}  // namespace treadle::TREADLE_ISA
