// The arguments of each op, and the table of kernels that every instruction set fills in.
// Activations are dense row-major float32. Callers have checked every size and index.
#pragma once
#include <cstddef>
#include <cstdint>

namespace treadle {

using Index = std::ptrdiff_t;

constexpr int kPanel = 32;      // weight rows stored together
constexpr int kBlock = 64;      // inputs are padded to, and rotated in, blocks of this many
constexpr int kMaxGroup = 256;  // the most inputs that share a quantization scale
constexpr int kPageTokens = 16;

enum class Number { float32, bfloat16, float16, int8, int4 };
enum class Activation { none, silu, gelu, gelu_tanh, relu };

// Internal linkage, so that the linker cannot hand one instruction set's copy to another.
static constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
static constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

// Packed weights: see docs/kernels.md for the layout.
struct Matrix {
  const uint8_t* data;
  const float* input_scale;  // quantized only: multiplies the input before it is rotated
  const float* bias;         // null, or kPanel values a panel
  Number number;
  bool gated;  // a panel holds 16 gate rows and then their 16 up rows
  Index experts, outputs, inputs, group;
  Index padded_inputs, panels, panel_bytes;  // derived by `describe_matrix`; panels are per expert
};

Matrix describe_matrix(Number number, bool gated, Index experts, Index outputs, Index inputs, Index group);

// out = (accumulate ? out : 0) + scale * activation(x W' + bias)
struct Linear {
  float* out;
  const float* x;
  Matrix matrix;
  Activation activation;
  float scale;
  bool accumulate;
  Index out_stride = matrix.outputs;  // `out` may be some columns of a wider buffer
};

// out += scale * the top_k experts' outputs, weighted by the softmax of their router logits
struct Moe {
  float* out;
  const float* x;
  Matrix router, up, down;
  Activation activation;
  Index top_k;
  float scale;
};

struct Embed {
  float* out;
  const void* table;
  Number number;
  const int32_t* ids;
  Index width;
  float scale;
};

struct Norm {
  float* out;
  const float *x, *weight, *bias;  // bias may be null
  Index width;
  float eps;
  bool centred;  // LayerNorm, not RMSNorm
};

// A row of `out` is the cosines and then the sines of position * frequencies.
struct Rotary {
  float* out;
  const int32_t* positions;
  const float* frequencies;
  Index count;
  float scale;
};

// A row of qkv holds the query heads, the key heads and then the value heads.
struct Heads {
  Index queries, keys, size;
};

// For each page and key head: keys as [size][16 tokens], then values as [16 tokens][size padded to 16].
struct Cache {
  void* data;
  Number number;
};

static constexpr Index head_page_elements(Index size) { return kPageTokens * (size + round_up(size, 16)); }

// Row r is token positions[r] of the sequence whose page table starts at pages[tables[r]].
struct Batch {
  const int32_t *positions, *tables, *pages;
};

// Normalizes and rotates queries and keys in place, then writes keys and values to the cache.
struct Rope {
  float* qkv;
  const float *rotary, *query_norm, *key_norm;  // each may be null
  float eps;
  Heads heads;
  Cache cache;
  Batch batch;
};

struct Attention {
  float* out;
  const float* qkv;
  Heads heads;
  Cache cache;
  Batch batch;
  float scale;
  Index window;  // 0 is unlimited
};

// Every `length` rows are a sequence whose tokens all see each other.
struct EncoderAttention {
  float* out;
  const float* qkv;
  Heads heads;
  float scale;
  Index length;
};

struct Draw {
  float temperature, top_p, min_p;
  Index top_k;
  double uniform;
  const uint32_t* mask;  // may be null
  int32_t token;         // result
  float certainty;       // result
};

struct Sample {
  float* logits;  // overwritten
  Index vocabulary;
  Draw* draws;
};

struct Kernels {
  void (*embed)(const Embed&, Index rows);
  void (*norm)(const Norm&, Index rows);
  void (*linear)(const Linear&, Index rows);
  void (*moe)(const Moe&, Index rows);
  void (*rotary)(const Rotary&, Index rows);
  void (*rope)(const Rope&, Index rows);
  void (*attention)(const Attention&, Index rows);
  void (*encoder_attention)(const EncoderAttention&, Index rows);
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
