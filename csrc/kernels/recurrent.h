// Layers that carry a state from token to token: the causal convolution, the gated delta rule and the selective scan.
#pragma once

struct Sequence {
  Index row, tokens;
  float* state;
  bool fresh;  // its state counts as zero
};

// Calls `visit(sequence, part)` for each of `parts` parts of each sequence.
template <class Visit>
void for_sequences(Batch batch, Index rows, float* state, Index state_width, Index parts, const Visit& visit) {
  Scratch scratch;
  Sequence* sequences = scratch.take<Sequence>(rows);
  Index count = 0;
  for (Index row = 0; row < rows; row++) {
    if (row && batch.tables[row] == batch.tables[row - 1]) sequences[count - 1].tokens++;
    else sequences[count++] = {row, 1, state + batch.slots[row] * state_width, batch.positions[row] == 0};
  }
  parallel_for(count * parts, [&](Index task) { visit(sequences[task / parts], task % parts); });
}

void causal_conv(const CausalConv& op, Index rows) {
  constexpr Index kColumns = 512;
  const Index history = op.taps - 1, width = op.width;
  for_sequences(op.batch, rows, op.state, history * width, ceil_div(width, kColumns), [&](Sequence s, Index strip) {
    const auto input = [&](Index token, Index c) {
      if (token >= 0) return load(op.x + (s.row + token) * width + c, width - c);
      return s.fresh ? F32{} : load(s.state + (history + token) * width + c, width - c);
    };
    const Index begin = strip * kColumns, end = std::min(width, begin + kColumns);
    for (Index token = 0; token < s.tokens; token++) {
      for (Index c = begin; c < end; c += kLanes) {
        F32 sum = op.bias ? load(op.bias + c, width - c) : F32{};
        for (Index tap = 0; tap < op.taps; tap++)
          sum += input(token - history + tap, c) * load(op.weight + tap * width + c, width - c);
        store(op.out + (s.row + token) * width + c, op.silu ? activate<Activation::silu>(sum) : sum, width - c);
      }
    }
    for (Index i = 0; i < history; i++) {
      for (Index c = begin; c < end; c += kLanes)
        store(s.state + i * width + c, input(s.tokens - history + i, c), width - c);
    }
  });
}

// One value head of one sequence. A strip of the state's columns stays in the first-level cache over all the tokens,
// which on a CPU takes fewer operations than solving chunks of them as matrix products.
struct HeadScan {
  struct Token {
    const float *query, *key, *value;
    float decay, beta, query_scale, key_scale;
  };
  const Scan& op;
  Sequence sequence;
  Index head;

  static float inverse_length(const float* x, Index size) {
    F32 squares = {};
    for (Index c = 0; c < size; c += kLanes) squares += load(x + c, size - c) * load(x + c, size - c);
    return 1 / __builtin_sqrtf(sum_of(squares) + 1e-6f);
  }

  Token token_at(Index row) const {
    const Index key_width = op.key_heads * op.key_size, heads = op.value_heads;
    const float *x = op.qkv + row * (2 * key_width + heads * op.value_size),
                *gate = op.gates + row * heads * (op.skip ? 1 : 2) + head;
    const float *query = x + head / (heads / op.key_heads) * op.key_size, *key = query + key_width;
    const float biased = *gate + op.bias[head], dt = biased > 20 ? biased : __builtin_log1pf(__builtin_expf(biased));
    Token token{query, key, x + 2 * key_width + head * op.value_size, exp(splat(op.rates[head] * dt))[0], dt, 1, 1};
    if (op.skip) return token;
    token.beta = 1 / (1 + __builtin_expf(-gate[heads]));
    token.query_scale = inverse_length(query, op.key_size) / __builtin_sqrtf(op.key_size);
    token.key_scale = inverse_length(key, op.key_size);
    return token;
  }

  // `left` is how many of the strip's columns exist.
  template <int kVectors>
  INLINE void strip(const Token* tokens, float* state, Index column, Index left) const {
    const Index size = op.value_size;
    for (Index t = 0; t < sequence.tokens; t++) {
      const Token token = tokens[t];
      F32 predicted[kVectors] = {}, update[kVectors], result[kVectors] = {};
      for (Index i = 0; i < op.key_size && !op.skip; i++) {
        UNROLL for (int v = 0; v < kVectors; v++) predicted[v] +=
            load(state + i * size + v * kLanes, left) * token.key[i];
      }
      UNROLL for (int v = 0; v < kVectors; v++) update[v] =
          (load(token.value + column + v * kLanes, left) - predicted[v] * (token.decay * token.key_scale)) *
          (token.beta * token.key_scale);
      for (Index i = 0; i < op.key_size; i++) {
        const float key = token.key[i], query = token.query[i];
        UNROLL for (int v = 0; v < kVectors; v++) {
          const F32 updated = load(state + i * size + v * kLanes, left) * token.decay + update[v] * key;
          store(state + i * size + v * kLanes, updated, left);
          result[v] += updated * query;
        }
      }
      float* out = op.out + ((sequence.row + t) * op.value_heads + head) * size + column;
      UNROLL for (int v = 0; v < kVectors; v++) {
        const F32 skipped = op.skip ? op.skip[head] * load(token.value + column + v * kLanes, left) : F32{};
        store(out + v * kLanes, result[v] * token.query_scale + skipped, left);
      }
    }
  }

  void run() const {
    Scratch scratch;
    Token* tokens = scratch.take<Token>(sequence.tokens);
    for (Index t = 0; t < sequence.tokens; t++) tokens[t] = token_at(sequence.row + t);
    float* state = sequence.state + head * op.key_size * op.value_size;
    if (sequence.fresh) std::memset(state, 0, op.key_size * op.value_size * sizeof(float));
    Index column = 0;
    for (; column + 4 * kLanes <= op.value_size; column += 4 * kLanes) strip<4>(tokens, state + column, column, kLanes);
    for (; column < op.value_size; column += kLanes) strip<1>(tokens, state + column, column, op.value_size - column);
  }
};

void scan(const Scan& op, Index rows) {
  for_sequences(op.batch, rows, op.state, op.value_heads * op.key_size * op.value_size, op.value_heads,
                [&](Sequence sequence, Index head) {
                  HeadScan{op, sequence, head}.run();
                });
}
