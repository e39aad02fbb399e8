// Tiled attention over pages, with an online softmax. A page is read once for all the query heads that share it.
#pragma once

constexpr int kQueryTile = 6;                          // queries in registers at once
constexpr int kKeyVectors = kRegisters == 32 ? 4 : 2;  // vectors of keys or values beside them
constexpr Index kKeyBlock = 128;                       // keys scored between two softmax updates
constexpr Index kBlockPages = kKeyBlock / kPageTokens;
constexpr Index kTaskQueries = 192;
constexpr Index kSplitKeys = 512;  // for few queries, a long context is split into parts of this size

// `tokens` consecutive rows of a sequence, for one key head's queries, against the keys from `begin` to `end`.
struct AttentionTask {
  Index row, tokens, head, begin, end;
  Index part, parts;  // when the keys are split, results go to partial slots and are merged
  Index partial;
  bool in_words;
};

// sums[r][v] += a[r][i] * b[v][i * b_stride ...] for i below count. Prefetches what lies `prefetch_bytes` past b.
template <int kRows, int kVectors, class T>
INLINE void multiply_add(F32 (&sums)[kRows][kVectors], const float* a, Index a_stride, const T* const (&b)[kVectors],
                         Index b_stride, Index count, Index prefetch_bytes) {
  for (Index i = 0; i < count; i++) {
    F32 columns[kVectors];
    UNROLL for (int v = 0; v < kVectors; v++) {
      columns[v] = load(b[v] + i * b_stride);
      if (v * kLanes % 16 == 0)
        __builtin_prefetch(reinterpret_cast<const void*>(uintptr_t(b[v] + i * b_stride) + prefetch_bytes), 0, 2);
    }
    UNROLL for (int r = 0; r < kRows; r++) {
      UNROLL for (int v = 0; v < kVectors; v++) sums[r][v] += columns[v] * a[r * a_stride + i];
    }
  }
}

template <class T>
struct KeyBlock {
  const T* pages[2 * kBlockPages];  // this block's and the next one's; the last real page repeats
  Index count, size, padded;        // `padded` is the values' width

  // Multiplies rows of scores or weights by the keys' (0) or values' (1) scales.
  template <int kRows>
  INLINE void rescale(float* scores, int which) const {
    for (Index key = 0; sizeof(T) == 1 && key < count; key += kLanes) {
      const T* page_scales = pages[key / kPageTokens] + (size + padded) * kPageTokens;
      const F32 scales = read<F32>(page_scales + (which * kPageTokens + key % kPageTokens) * sizeof(float));
      UNROLL for (int r = 0; r < kRows; r++)
          store(scores + r * kKeyBlock + key, load(scores + r * kKeyBlock + key) * scales);
    }
  }

  template <int kRows>
  [[gnu::noinline]] void score(const float* queries, float* scores) const {
    for (Index key = 0; key < count; key += kKeyVectors * kLanes) {
      F32 sums[kRows][kKeyVectors] = {};
      const T* keys[kKeyVectors];
      UNROLL for (int v = 0; v < kKeyVectors; v++) keys[v] =
          pages[(key + v * kLanes) / kPageTokens] + (key + v * kLanes) % kPageTokens;
      multiply_add(sums, queries, round_up(size, 16), keys, kPageTokens, size, size * kPageTokens * sizeof(T));
      UNROLL for (int r = 0; r < kRows; r++) {
        UNROLL for (int v = 0; v < kKeyVectors; v++) store(scores + r * kKeyBlock + key + v * kLanes, sums[r][v]);
      }
    }
  }

  template <int kRows, int kVectors>
  [[gnu::noinline]] void add_values(const float* weights, const float* correction, float* acc, Index column) const {
    F32 sums[kRows][kVectors];
    UNROLL for (int r = 0; r < kRows; r++) {
      UNROLL for (int v = 0; v < kVectors; v++) sums[r][v] =
          load(acc + r * padded + column + v * kLanes) * correction[r];
    }
    for (Index page = 0; page * kPageTokens < count; page++) {
      const T *start = pages[page] + size * kPageTokens, *values[kVectors];
      UNROLL for (int v = 0; v < kVectors; v++) values[v] = start + column + v * kLanes;
      multiply_add(sums, weights + page * kPageTokens, kKeyBlock, values, padded,
                   std::min<Index>(kPageTokens, count - page * kPageTokens),
                   uintptr_t(pages[page + kBlockPages]) - uintptr_t(start));
    }
    UNROLL for (int r = 0; r < kRows; r++) {
      UNROLL for (int v = 0; v < kVectors; v++) store(acc + r * padded + column + v * kLanes, sums[r][v]);
    }
  }

  // Adds this block to `acc` for a tile of queries. `weigh(scores, r)` is query r's `OnlineSoftmax::update`.
  template <class Weigh>
  INLINE void attend(const float* queries, Index rows, float* acc, const Weigh& weigh) const {
    if (count <= 0) return;
    with_constant<kQueryTile>(rows, [&]<int kRows>() {
      alignas(64) float scores[kRows * kKeyBlock], correction[kRows];
      score<kRows>(queries, scores);
      rescale<kRows>(scores, 0);
      for (int r = 0; r < kRows; r++) correction[r] = weigh(scores + r * kKeyBlock, r);
      rescale<kRows>(scores, 1);
      Index column = 0;
      for (; column + kKeyVectors * kLanes <= padded; column += kKeyVectors * kLanes)
        add_values<kRows, kKeyVectors>(scores, correction, acc, column);
      for (; column < padded; column += kLanes) add_values<kRows, 1>(scores, correction, acc, column);
    });
  }
};

struct OnlineSoftmax {
  float row_max = -1e30f, total = 0;

  // Turns the scores from `begin` to `end` into weights and the rest into 0. Returns the factor for earlier weights.
  INLINE float update(float* scores, Index count, Index begin, Index end) {
    F32 maxima = splat(row_max), sum = {};
    const bool unmasked = begin <= 0 && end >= kKeyBlock;
    for (Index c = 0; c < count; c += kLanes) {
      const I32 key = lane_numbers() + int32_t(c);
      if (!unmasked)
        store(scores + c, ((key >= int32_t(begin)) & (key < int32_t(end))) ? load(scores + c) : splat(-kInfinity));
      maxima = max(maxima, load(scores + c));
    }
    const float new_max = max_of(maxima), correction = new_max == row_max ? 1 : exp(splat(row_max - new_max))[0];
    for (Index c = 0; c < count; c += kLanes) {
      const F32 weight = exp(load(scores + c) - new_max);
      store(scores + c, weight);
      sum += weight;
    }
    row_max = new_max, total = total * correction + sum_of(sum);
    return correction;
  }
};

#include "word_attention.h"
#if defined(TREADLE_AMX)
#include "amx_attention.h"
#endif

// Caps one query's scores, and applies ALiBi. `distance` is from the first of these keys to the query's reach.
[[gnu::noinline]] void adjust_scores(const Attention& op, float* scores, Index count, Index head, Index distance) {
  const float cap = op.cap, slope = op.slopes ? op.slopes[head] : 0;
  for (Index c = 0; c < count; c += kLanes) {
    const F32 capped = cap ? activate<Activation::tanh>(load(scores + c) * (1 / cap)) * cap : load(scores + c);
    store(scores + c, capped + convert<F32>(lane_numbers() + int32_t(c - distance)) * slope);
  }
}

// Adds T5's bias to one query's scores. `offset` is the first key's position less the query's.
[[gnu::noinline]] void add_distance_bias(const Attention& op, float* scores, Index count, Index head, Index offset) {
  const Index far = op.max_distance;
  const float* bias = op.distance_bias + head * (2 * far + 1) + far;
  for (Index c = 0; c < count; c += kLanes) {
    const Index low = offset + c, high = low + kLanes - 1;
    if (high <= -far || low >= far) store(scores + c, load(scores + c) + bias[low >= far ? far : -far]);
    else if (low >= -far && high <= far) store(scores + c, load(scores + c) + load(bias + low));
    else
      for (Index lane = 0; lane < kLanes; lane++) scores[c + lane] += bias[std::max(-far, std::min(low + lane, far))];
  }
}

// How many of the rows from `row` on are consecutive tokens of one sequence.
Index run_length(Batch batch, Index row, Index rows) {
  Index length = 1;
  while (row + length < rows && batch.tables[row + length] == batch.tables[row] &&
         batch.positions[row + length] == batch.positions[row] + length)
    length++;
  return length;
}

#include "sparse_attention.h"

// What one op's tasks share. A query is one head of one token; a task's queries are ordered by token.
template <class T>
struct AttentionKernel {
  static constexpr bool kHasWords = kHasFastWords && std::is_same_v<T, Half>;

  const Attention& op;
  Index group = op.heads.queries / op.heads.keys, size = op.heads.size, query_width = round_up(size, 16);
  Index value_size = op.rank ? op.rank : size, padded = round_up(value_size, 16);
  const int32_t* reach = op.batch.reach ? op.batch.reach : op.batch.positions;

  Index first_key(Index position) const { return op.window ? std::max<Index>(0, position + 1 - op.window) : 0; }

  Index head_of(const AttentionTask& task, Index query) const { return task.head * group + query % group; }

  void write_result(const AttentionTask& task, Index query, const float* acc, float total) const {
    float* out = op.out + ((task.row + query / group) * op.heads.queries + head_of(task, query)) * value_size;
    for (Index c = 0; c < value_size; c += kLanes) store(out + c, load(acc + c) * (1 / total), value_size - c);
  }

  // The pages of the keys from `first` on. Latents are first unpacked into `buffer`.
  KeyBlock<T> key_block(const AttentionTask& task, Index first, float* buffer) const {
    KeyBlock<T> block{{}, 0, size, padded};
    const int32_t* pages = op.batch.pages + op.batch.tables[task.row];
    const Index last = (task.end - 1 - first) / kPageTokens;
    for (Index p = 0; p < 2 * kBlockPages; p++) {
      const Index page = pages[first / kPageTokens + std::min(p, last)];
      if (!op.rank) block.pages[p] = head_page<T>(op.cache, op.heads, page, task.head);
      else if (p > std::min(last, kBlockPages - 1)) block.pages[p] = block.pages[p - 1];
      else {
        float* unpacked = buffer + p * kPageTokens * (size + padded);
        with_cache_type(op.cache.number, [&]<class Stored>(Stored) {
          unpack_latents(unpacked, latent_page<Stored>(op.cache, size, page), op.rank, size);
        });
        block.pages[p] = reinterpret_cast<const T*>(unpacked);
      }
    }
    return block;
  }

  // Leaves each query's weighted sum of values in `acc` [queries][padded], not yet divided by its softmax's total.
  void attend(const AttentionTask& task, float* acc, OnlineSoftmax* softmax) const {
    if (op.sparsity.block && is_sparse(op, task)) [[unlikely]]
      return SparseTask<T>{*this, task}.attend(acc, softmax);
    Scratch scratch;
    const Index count = task.tokens * group, width = (op.heads.queries + (op.rank ? 0 : 2 * op.heads.keys)) * size;
    float *queries = scratch.take<float>(count * query_width),
          *buffer = scratch.take<float>(op.rank ? kKeyBlock * (size + padded) : 0);
    Index *begins = scratch.take<Index>(count), *ends = scratch.take<Index>(count);
    std::memset(acc, 0, count * padded * sizeof(float));
    for (Index q = 0; q < count; q++) {
      const Index row = task.row + q / group, head = head_of(task, q);
      const float* query = op.qkv + row * width + head * size;
      for (Index c = 0; c < query_width; c += kLanes)
        store(queries + q * query_width + c, load(query + c, size - c) * op.scale);
      begins[q] = first_key(op.batch.positions[row]), ends[q] = reach[row] + 1;
      softmax[q] = op.sinks && task.part == 0 ? OnlineSoftmax{op.sinks[head], 1} : OnlineSoftmax{};
    }
    // How many keys of the block at `first` a tile of queries needs.
    const auto key_count = [&](Index first, Index last_query) {
      return std::min({kKeyBlock, task.end - first, ends[last_query] - first});
    };
    const auto adjust = [&](float* scores, Index first, Index keys, Index q) __attribute__((always_inline)) {
      if (op.cap || op.slopes) [[unlikely]]
        adjust_scores(op, scores, keys, head_of(task, q), ends[q] - 1 - first);
      if (op.distance_bias) [[unlikely]]
        add_distance_bias(op, scores, keys, head_of(task, q), first - op.batch.positions[task.row + q / group]);
    };
    const auto attend_in_floats = [&](KeyBlock<T>& block, Index first, Index q) __attribute__((noinline)) {
      const Index rows = std::min<Index>(kQueryTile, count - q);
      block.count = key_count(first, q + rows - 1);
      block.attend(queries + q * query_width, rows, acc + q * padded, [&](float* scores, int r) {
        adjust(scores, first, block.count, q + r);
        return softmax[q + r].update(scores, block.count, begins[q + r] - first,
                                     std::min(block.count, ends[q + r] - first));
      });
    };
    if constexpr (kHasWords) {
      const auto attend_with = [&](auto&& block, Index tile) {
        for (Index first = task.begin; first < task.end; first += kKeyBlock) {
          KeyBlock<T> stored = key_block(task, first, buffer);
          block.fill(stored.pages, std::min(kKeyBlock, task.end - first));
          for (Index q = 0; q < count; q += tile) {
            const Index rows = std::min(tile, count - q), keys = key_count(first, q + rows - 1);
            if (!block.is_precise(q, rows)) [[unlikely]] {
              attend_in_floats(stored, first, q);
              continue;
            }
            block.attend(q, rows, keys, acc + q * padded, softmax + q, [&](float* scores, int r) {
              adjust(scores, first, keys, q + r);
              return KeyRange{begins[q + r] - first, std::min(keys, ends[q + r] - first)};
            });
          }
        }
      };
#if defined(TREADLE_AMX)
      if (task.in_words && AmxBlock::applies(size, count))
        return attend_with(AmxBlock(scratch, queries, count, size), AmxBlock::kTile);
#endif
      if (task.in_words) return attend_with(WordBlock(scratch, queries, count, size), kQueryTile);
    }
    for (Index first = task.begin; first < task.end; first += kKeyBlock) {
      KeyBlock<T> block = key_block(task, first, buffer);
      for (Index q = 0; q < count; q += kQueryTile) attend_in_floats(block, first, q);
    }
  }

  void merge(const AttentionTask& task, float* acc, const OnlineSoftmax* softmax) const {
    const Index count = task.tokens * group;
    for (Index q = 0; q < count; q++) {
      float row_max = -kInfinity, total = 0, *merged = acc + q * padded;
      for (Index p = 0; p < task.parts; p++) row_max = std::max(row_max, softmax[p * count + q].row_max);
      for (Index p = 0; p < task.parts; p++) {
        const float weight = __builtin_expf(softmax[p * count + q].row_max - row_max);
        total += weight * softmax[p * count + q].total;
        for (Index c = 0; c < padded; c += kLanes)
          store(merged + c, (p ? load(merged + c) : F32{}) + weight * load(merged + p * count * padded + c));
      }
      write_result(task, q, merged, total);
    }
  }

  // Calls `visit(task)` for each task, and returns how many partial slots they need.
  template <class Visit>
  Index plan(Index rows, const Visit& visit) const {
    const int32_t* positions = op.batch.positions;
    const Index max_tokens = std::max<Index>(1, kTaskQueries / group);
    Index partial = 0;
    for (Index row = 0, length; row < rows; row += length) {
      length = run_length(op.batch, row, rows);
      Index unread = 0;
      while (kHasWords && !op.invariant && op.batch.unread && unread < length && op.batch.unread[row + unread])
        unread++;
      const bool in_words = WordBlock::applies(size, unread * group);
      if (in_words) length = unread;
      for (Index head = 0; head < op.heads.keys; head++) {
        for (Index at = row; at < row + length; at += max_tokens) {
          const Index tokens = std::min(max_tokens, row + length - at);
          const Index end = reach[at + tokens - 1] + 1, alignment = op.invariant ? kKeyBlock : kPageTokens;
          const Index begin = std::min(first_key(positions[at]), end - 1) / alignment * alignment;
          const Index span = length <= max_tokens && !op.invariant ? kSplitKeys : end,
                      parts = ceil_div(end - begin, span);
          for (Index part = 0; part < parts; part++) {
            visit(AttentionTask{at, tokens, head, begin + part * span, std::min(end, begin + (part + 1) * span), part,
                                parts, partial, in_words});
            if (parts > 1) partial += tokens * group;
          }
        }
      }
    }
    return partial;
  }

  void run(Index rows) const {
    Scratch scratch;
    Index count = 0;
    const Index slots = plan(rows, [&](AttentionTask) { count++; });
    AttentionTask *tasks = scratch.take<AttentionTask>(count), *next = tasks;
    plan(rows, [&](AttentionTask task) { *next++ = task; });
    float* partial_acc = scratch.take<float>(slots * padded);
    OnlineSoftmax* partial_softmax = scratch.take<OnlineSoftmax>(slots);

    parallel_for(count, [&](Index i) {
      const AttentionTask& task = tasks[i];
      if (task.parts > 1) return attend(task, partial_acc + task.partial * padded, partial_softmax + task.partial);
      Scratch task_scratch;
      float* acc = task_scratch.take<float>(task.tokens * group * padded);
      OnlineSoftmax* softmax = task_scratch.take<OnlineSoftmax>(task.tokens * group);
      attend(task, acc, softmax);
      for (Index q = 0; q < task.tokens * group; q++) write_result(task, q, acc + q * padded, softmax[q].total);
    });
    if (slots == 0) return;
    for_rows(count, group * padded, [&](Index i) {
      if (tasks[i].parts > 1 && tasks[i].part == 0)
        merge(tasks[i], partial_acc + tasks[i].partial * padded, partial_softmax + tasks[i].partial);
    });
  }
};

void attention(const Attention& op, Index rows) {
  with_cache_type(op.rank ? Number::float32 : op.cache.number, [&]<class T>(T) { AttentionKernel<T>{op}.run(rows); });
}

// Reuses paged attention: the cache is in scratch memory, and each row sees up to its sequence's end.
void encoder_attention(const EncoderAttention& op, Index rows) {
  if (op.rounded && Int8Attention::suits(op.heads)) return int8_attention(op, rows);
  Scratch scratch;
  int32_t *positions = scratch.take<int32_t>(rows), *tables = scratch.take<int32_t>(rows);
  int32_t *reach = scratch.take<int32_t>(rows), *pages = scratch.take<int32_t>(rows), page_count = 0;
  for (Index row = 0; row < rows; row++) {
    positions[row] = row - op.starts[row], tables[row] = positions[row] ? tables[row - 1] : page_count;
    if (positions[row] % kPageTokens == 0) pages[page_count] = page_count, page_count++;
  }
  for (Index row = rows - 1; row >= 0; row--)
    reach[row] = row + 1 < rows && positions[row + 1] ? reach[row + 1] : positions[row];
  const Batch batch{positions, tables, pages, reach};
  const Cache cache{scratch.take<uint8_t>(page_count * op.heads.keys * head_page_bytes(op.heads.size, sizeof(float))),
                    Number::float32};
  rope({const_cast<float*>(op.qkv), nullptr, nullptr, nullptr, 0, op.heads, cache, batch}, rows);
  attention({op.out, op.qkv, op.heads, cache, batch, op.scale, 0}, rows);
}
