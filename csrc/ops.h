// The arguments of each op, and the table of kernels that every instruction set fills in.
// Activations are dense row-major float32. Callers have checked every size and index.
#pragma once
#include <cstddef>
#include <cstdint>

namespace treadle {

using Index = std::ptrdiff_t;

constexpr int kPanel = 32;      // weight rows stored together
constexpr int kBlock = 64;      // inputs are padded to, and rotated in, blocks of this many
constexpr int kMaxGroup = 256;  // the largest quantization group
constexpr int kPageTokens = 16;

// `fine` is 8-bit codes with a scale and an offset for every 16 or 32 inputs, with no rotation. `fp8` is E4M3,
// and `fp8_e5m2` is only for caches.
enum class Number { float32, bfloat16, float16, int8, int4, fine, fp8, fp8_e5m2 };
enum class Activation { none, silu, gelu, gelu_tanh, relu, quick_gelu, sigmoid, tanh, clamped_silu, gegelu };
enum class Levels { integer, fp4, fp8, natural, iq4, nf4, bnb_fp4 };

// Internal linkage, so that the linker cannot hand one instruction set's copy to another.
static constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
static constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

// The format of weights that a checkpoint has already quantized: see quantization.formats.Coding.
// A panel is expanded to the matrix's `number` on use.
struct Coding {
  Levels levels;
  Index bits, group;  // with bits = 0, the weights are stored as `number`
  bool offsets;
  bool superblocks = false;
};

constexpr int kSuperblock = 256;  // inputs whose groups' scales share a factor, in GGUF's K-quants

static constexpr bool is_looked_up(Levels levels) {
  return levels != Levels::integer && levels != Levels::natural && levels != Levels::fp8;
}

// What the kernels add to a level to make it an unsigned byte.
static constexpr int zero_point(Coding coding) {
  if (coding.levels == Levels::integer) return 1 << (coding.bits - 1);
  return coding.levels == Levels::fp4 ? 12 : is_looked_up(coding.levels) ? 128 : 0;
}

// What one row's scales and offsets take: all their factors, and each group's multiples of those.
static constexpr Index factor_bytes(Coding coding, Index inputs) {
  return coding.superblocks ? ceil_div(inputs, kSuperblock) * (coding.offsets ? 4 : 2) : 4;
}
static constexpr Index multiple_bytes(Coding coding) {
  if (coding.superblocks) return coding.offsets && coding.bits != 2 ? 2 : 1;
  return coding.offsets ? 4 : 2;
}

// Packed weights: see docs/kernels.md for the layout.
struct Matrix {
  const uint8_t* data;
  const float* input_scale;  // multiplies the input before it is rotated; null where it is not
  const float* bias;         // null, or kPanel values a panel
  Number number;
  bool gated;  // a panel holds 16 gate rows and then their 16 up rows
  Index experts, outputs, inputs, group;
  Index padded_inputs, panels, panel_bytes;  // derived by `describe_matrix`; panels are per expert
  Coding coding;
  Index expanded_bytes;  // of a panel
  const int32_t* order;  // null, or [experts][inputs]: each column's input, for GPTQ's act-order
};

Matrix describe_matrix(Number number, bool gated, Index experts, Index outputs, Index inputs, Index group,
                       Coding coding = {});

// out = (accumulate ? out : 0) + scale * activation(x W' + bias)
struct Linear {
  float* out;
  const float* x;
  Matrix matrix;
  Activation activation;
  float scale;
  bool accumulate;
  Index out_stride = matrix.outputs;  // `out` may be some columns of a wider buffer
  bool unfused = false;               // `out` gets a gated matrix's gates and then its ups, not combined
};

// A product for each head, whose matrix is an expert: x [rows][heads][inputs] -> out [rows][heads][outputs].
struct LinearByHead {
  float* out;
  const float* x;
  Matrix matrix;
  Index x_head_stride = matrix.inputs;
  Index out_head_stride = matrix.outputs;  // columns past `outputs` are not written
};

// The fields of backends.base.Routing.
struct Routing {
  bool sigmoid = false, normalize = true;
  Index groups = 1, top_groups = 1;
  const float *bias = nullptr, *scales = nullptr;
};

// out += scale * the weighted outputs of each row's top_k experts
struct Moe {
  float* out;
  const float* x;
  Matrix router, up, down;
  Activation activation;
  Index top_k;
  float scale;
  Routing routing = {};
  const float* router_input = x;
  int64_t* counts = nullptr;
};

// out [rows][width] = (accumulate ? out : 0) + scale * table[ids]
struct Embed {
  float* out;
  const void* table;
  Number number;
  const int32_t* ids;
  Index width;
  float scale;
  bool accumulate = false;
};

// RMSNorm or LayerNorm of x [rows][width].
struct Norm {
  float* out;
  const float *x, *weight, *bias;  // bias may be null
  Index width;
  float eps;
  bool centred;  // LayerNorm, not RMSNorm
  bool accumulate = false;
  Index group = width;  // columns that are normalized together
};

// out = (accumulate ? out : 0) + scale * x * activation(gate)
struct Blend {
  float* out;
  const float *x, *gate;  // gate may be null
  Index width, out_stride, x_stride, gate_stride;
  bool one_gate;  // gate is [rows][1]
  Activation activation;
  float scale;
  bool accumulate;
};

// A row of `out` is the cosines and then the sines of positions [axes] times frequencies [axes][count].
struct Rotary {
  float* out;
  const int32_t* positions;
  const float* frequencies;
  Index count;
  float scale;
  Index axes = 1;
};

// A row of qkv holds the query heads, the key heads and then the value heads.
struct Heads {
  Index queries, keys, size;
};

// For each page and key head: keys as [size][16 tokens], then values as [16 tokens][size padded to 16].
// A page of latents is [16 tokens][size padded to 16].
// An 8-bit page ends with float scales [2][16 tokens]: of keys and values, or of latents and their rope keys.
struct Cache {
  void* data;
  Number number;
};

static constexpr Index page_bytes(Index elements, Index element_bytes) {
  return kPageTokens * (elements * element_bytes + (element_bytes == 1 ? 2 * sizeof(float) : 0));
}
static constexpr Index head_page_bytes(Index size, Index element_bytes) {
  return page_bytes(size + round_up(size, 16), element_bytes);
}

// Row r is token positions[r] of the sequence whose page table starts at pages[tables[r]].
struct Batch {
  const int32_t *positions, *tables, *pages;
  const int32_t* reach = nullptr;  // the last position that a row sees, if not its own
  const int32_t* slots = nullptr;  // of recurrent state
  const int32_t* unread = nullptr;  // see backends.base.Batch
};

// Normalizes and rotates queries and keys in place, then writes keys and values to the cache, if there is one.
struct Rope {
  float* qkv;
  const float *rotary, *query_norm, *key_norm;  // each may be null
  float eps;
  Heads heads;
  Cache cache;
  Batch batch;
  Index rope_dim = heads.size;
  const float* value_norm = nullptr;
};

// See backends.base.BlockSparsity. A `block` of 0 is dense attention.
struct BlockSparsity {
  Index block = 0, local = 0, stride = 0, offset = 0, step = 0;
};

// Causal attention over the cache: qkv [rows][(queries + 2 * keys) * size] -> out [rows][queries * size].
struct Attention {
  float* out;
  const float* qkv;
  Heads heads;
  Cache cache;
  Batch batch;
  float scale;
  Index window;  // 0 is unlimited
  const float* sinks = nullptr;
  Index rank = 0;                 // if not 0, `qkv` is only queries, and the cache holds latents of this rank
  bool invariant = false;         // sums in an order that does not depend on what else is in the batch
  float cap = 0;                  // if not 0, a score s becomes cap * tanh(s / cap)
  const float* slopes = nullptr;  // of ALiBi, for each query head
  const float* distance_bias = nullptr;  // [query heads][2 * max_distance + 1], by a key's offset from its query
  Index max_distance = 0;
  BlockSparsity sparsity = {};
};

// Bidirectional attention within packed sequences. Row r's sequence begins at row starts[r].
struct EncoderAttention {
  float* out;
  const float* qkv;
  Heads heads;
  float scale;
  const int32_t* starts;
  bool rounded;  // the products may be in 8 bits
};

// See backends.base.LatentWeights. With no `query_norm`, there is no `query_up`.
struct LatentPrepare {
  float* queries;
  const float *x, *rotary;
  Matrix down, query_up;
  const float *query_norm, *latent_norm;
  float eps;
  Index heads, rank, nope_dim, rope_dim;
  Cache cache;
  Batch batch;
};

// See backends.base.UpProjections. queries [rows][heads][nope_dim + rope_dim] -> out [rows][heads][value size].
struct LatentAttention {
  float* out;
  const float* queries;
  Matrix expand, absorb, values;
  Index expand_from, rope_dim;
  Cache cache;
  Batch batch;
  float scale;
  bool invariant = false;  // never expands, since the two forms round differently
};

// A depthwise convolution. x is [rows][width], weight [taps][width], and state [slots][taps - 1][width].
struct CausalConv {
  float* out;
  const float *x, *weight, *bias;  // bias may be null
  Index width, taps;
  float* state;
  Batch batch;
  bool silu = true;
};

// See backends.base.Recurrence.
struct Scan {
  float* out;
  const float *qkv, *gates;
  Index key_heads, value_heads, key_size, value_size;
  const float *rates, *bias, *skip;  // with no skip, the gated delta rule
  float* state;
  Batch batch;
};

// See backends.base.ChannelRecurrence.
struct ChannelScan {
  float* out;
  const float *queries, *keys, *values, *gates, *rates, *skip;
  Index state_size, channels;
  float* state;
  Batch batch;
};

// One row's sampling options, and its result.
struct SampleRow {
  float temperature, top_p, min_p;
  Index top_k;
  double uniform;
  const uint32_t* mask;  // may be null
  int32_t token;         // result
  float certainty;       // result
};

struct Sample {
  float* logits;  // [rows][vocabulary]; overwritten
  Index vocabulary;
  SampleRow* draws;
};

struct Kernels {
  void (*embed)(const Embed&, Index rows);
  void (*norm)(const Norm&, Index rows);
  void (*blend)(const Blend&, Index rows);
  void (*linear)(const Linear&, Index rows);
  void (*linear_by_head)(const LinearByHead&, Index rows);
  void (*moe)(const Moe&, Index rows);
  void (*rotary)(const Rotary&, Index rows);
  void (*rope)(const Rope&, Index rows);
  void (*attention)(const Attention&, Index rows);
  void (*encoder_attention)(const EncoderAttention&, Index rows);
  void (*latent_prepare)(const LatentPrepare&, Index rows);
  void (*latent_attention)(const LatentAttention&, Index rows);
  void (*causal_conv)(const CausalConv&, Index rows);
  void (*scan)(const Scan&, Index rows);
  void (*channel_scan)(const ChannelScan&, Index rows);
  void (*sample)(const Sample&, Index rows);
  double (*read_memory)(const uint8_t* data, Index bytes);  // returns the bytes read
  double (*multiply_in_cache)(Number);                      // returns the operations done
};

struct Isa {
  const char* name;
  const Kernels* kernels;  // null where this CPU cannot run them
};

// The instruction sets in this build, worst first. Ends with a null name.
const Isa* instruction_sets();

}  // namespace treadle
