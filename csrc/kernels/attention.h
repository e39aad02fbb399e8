// Tiled attention over pages, with a running softmax. A page is read once for all the query heads that share it.
#pragma once

constexpr int kQueryTile = 6;                          // queries in registers at once
constexpr int kKeyVectors = kRegisters == 32 ? 4 : 2;  // vectors of keys or values beside them
constexpr Index kKeyBlock = 128;                       // keys scored between two softmax updates
constexpr Index kBlockPages = kKeyBlock / kPageTokens;
constexpr Index kTaskQueries = 96;
constexpr Index kSplitKeys = 512;  // a few queries' long context is shared out in such parts

// `tokens` consecutive rows of a sequence, for one key head's queries, against the keys from `begin` to `end`.
struct AttentionTask {
  Index row, tokens, head, begin, end;
  Index part, parts;  // when the keys are split, results go to partial slots and are merged
  Index partial;
};

// sums[r][v] += a[r][i] * b[v][i * b_stride ...] for i below count. Prefetches what lies `ahead` bytes past b.
template <int kRows, int kVectors, class T>
INLINE void multiply_add(F32 (&sums)[kRows][kVectors], const float* a, Index a_stride, const T* const (&b)[kVectors],
                         Index b_stride, Index count, Index ahead) {
  for (Index i = 0; i < count; i++) {
    F32 columns[kVectors];
    UNROLL for (int v = 0; v < kVectors; v++) {
      columns[v] = load(b[v] + i * b_stride);
      if (v * kLanes % 16 == 0)
        __builtin_prefetch(reinterpret_cast<const void*>(uintptr_t(b[v] + i * b_stride) + ahead), 0, 2);
    }
    UNROLL for (int r = 0; r < kRows; r++) {
      UNROLL for (int v = 0; v < kVectors; v++) sums[r][v] += columns[v] * a[r * a_stride + i];
    }
  }
}

template <class T>
struct KeyBlock {
  const T* pages[2 * kBlockPages];  // this block's and the next one's; the last real page repeats
  Index first, count, size, padded;

  template <int kRows>
  [[gnu::noinline]] void score(const float* queries, float* scores) const {
    for (Index key = 0; key < count; key += kKeyVectors * kLanes) {
      F32 sums[kRows][kKeyVectors] = {};
      const T* keys[kKeyVectors];
      UNROLL for (int v = 0; v < kKeyVectors; v++) keys[v] =
          pages[(key + v * kLanes) / kPageTokens] + (key + v * kLanes) % kPageTokens;
      multiply_add(sums, queries, padded, keys, kPageTokens, size, size * kPageTokens * sizeof(T));
      UNROLL for (int r = 0; r < kRows; r++) {
        UNROLL for (int v = 0; v < kKeyVectors; v++) store(scores + r * kKeyBlock + key + v * kLanes, sums[r][v]);
      }
    }
  }

  template <int kRows, int kVectors>
  [[gnu::noinline]] void gather(const float* weights, const float* decay, float* totals, Index column) const {
    F32 sums[kRows][kVectors];
    UNROLL for (int r = 0; r < kRows; r++) {
      UNROLL for (int v = 0; v < kVectors; v++) sums[r][v] = load(totals + r * padded + column + v * kLanes) * decay[r];
    }
    for (Index page = 0; page * kPageTokens < count; page++) {
      const T *start = pages[page] + size * kPageTokens, *values[kVectors];
      UNROLL for (int v = 0; v < kVectors; v++) values[v] = start + column + v * kLanes;
      multiply_add(sums, weights + page * kPageTokens, kKeyBlock, values, padded,
                   std::min<Index>(kPageTokens, count - page * kPageTokens),
                   uintptr_t(pages[page + kBlockPages]) - uintptr_t(start));
    }
    UNROLL for (int r = 0; r < kRows; r++) {
      UNROLL for (int v = 0; v < kVectors; v++) store(totals + r * padded + column + v * kLanes, sums[r][v]);
    }
  }
};

struct Softmax {
  float largest = -1e30f, total = 0;

  // Turns the scores from `begin` to `end` into weights and the rest into 0. Returns the decay of earlier weights.
  INLINE float update(float* scores, Index count, Index begin, Index end) {
    F32 most = splat(largest), sum = {};
    const bool whole = begin <= 0 && end >= kKeyBlock;
    for (Index c = 0; c < count; c += kLanes) {
      const I32 key = lane_numbers() + int32_t(c);
      if (!whole)
        store(scores + c, ((key >= int32_t(begin)) & (key < int32_t(end))) ? load(scores + c) : splat(-kInfinity));
      most = max(most, load(scores + c));
    }
    const float now = max_of(most), decay = now == largest ? 1 : exp(splat(largest - now))[0];
    for (Index c = 0; c < count; c += kLanes) {
      const F32 weight = exp(load(scores + c) - now);
      store(scores + c, weight);
      sum += weight;
    }
    largest = now, total = total * decay + sum_of(sum);
    return decay;
  }
};

// What one op's tasks share. A query is one head of one token; a task's queries are ordered by token.
template <class T>
struct Attender {
  const Attention& op;
  bool causal;
  Index group = op.heads.queries / op.heads.keys, size = op.heads.size, padded = round_up(size, 16);

  Index first_key(Index position) const { return op.window ? std::max<Index>(0, position + 1 - op.window) : 0; }

  Index head_of(const AttentionTask& task, Index query) const { return task.head * group + query % group; }

  void write_result(const AttentionTask& task, Index query, const float* totals, float total) const {
    float* out = op.out + ((task.row + query / group) * op.heads.queries + head_of(task, query)) * size;
    for (Index c = 0; c < size; c += kLanes) store(out + c, load(totals + c) * (1 / total), size - c);
  }

  KeyBlock<T> key_block(const AttentionTask& task, Index first) const {
    KeyBlock<T> block{{}, first, std::min(kKeyBlock, task.end - first), size, padded};
    const int32_t* pages = op.batch.pages + op.batch.tables[task.row];
    for (Index p = 0; p < 2 * kBlockPages; p++)
      block.pages[p] = head_page<T>(op.cache, op.heads,
                                    pages[std::min(first + p * kPageTokens, task.end - 1) / kPageTokens], task.head);
    return block;
  }

  // Leaves each query's weighted sum of values in `totals`, not yet divided by its softmax's total.
  void attend(const AttentionTask& task, float* totals, Softmax* softmax) const {
    Scratch scratch;
    const Index count = task.tokens * group, width = (op.heads.queries + 2 * op.heads.keys) * size;
    float* queries = scratch.take<float>(count * padded);
    Index* positions = scratch.take<Index>(count);
    for (Index q = 0; q < count; q++) {
      const float* query = op.qkv + (task.row + q / group) * width + head_of(task, q) * size;
      for (Index c = 0; c < padded; c += kLanes) {
        store(queries + q * padded + c, load(query + c, size - c) * op.scale);
        store(totals + q * padded + c, F32{});
      }
      positions[q] = causal ? op.batch.positions[task.row + q / group] : task.end - 1;
      softmax[q] = {};
    }
    for (Index first = task.begin; first < task.end; first += kKeyBlock) {
      KeyBlock<T> block = key_block(task, first);
      for (Index q = 0; q < count; q += kQueryTile) {
        const Index rows = std::min<Index>(kQueryTile, count - q);
        block.count = std::min({kKeyBlock, task.end - first, positions[q + rows - 1] + 1 - first});
        if (block.count <= 0) continue;
        with_constant<kQueryTile>(rows, [&]<int kRows>() {
          alignas(64) float scores[kRows * kKeyBlock], decay[kRows];
          block.template score<kRows>(queries + q * padded, scores);
          for (int r = 0; r < kRows; r++) {
            const Index begin = first_key(positions[q + r]) - first,
                        end = std::min(block.count, positions[q + r] + 1 - first);
            decay[r] = softmax[q + r].update(scores + r * kKeyBlock, block.count, begin, end);
          }
          Index column = 0;
          for (; column + kKeyVectors * kLanes <= padded; column += kKeyVectors * kLanes)
            block.template gather<kRows, kKeyVectors>(scores, decay, totals + q * padded, column);
          for (; column < padded; column += kLanes)
            block.template gather<kRows, 1>(scores, decay, totals + q * padded, column);
        });
      }
    }
  }

  void merge(const AttentionTask& task, float* totals, const Softmax* softmax) const {
    const Index count = task.tokens * group;
    for (Index q = 0; q < count; q++) {
      float largest = -kInfinity, total = 0, *merged = totals + q * padded;
      for (Index p = 0; p < task.parts; p++) largest = std::max(largest, softmax[p * count + q].largest);
      for (Index p = 0; p < task.parts; p++) {
        const float weight = __builtin_expf(softmax[p * count + q].largest - largest);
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
    const int32_t *positions = op.batch.positions, *tables = op.batch.tables;
    const Index most_tokens = std::max<Index>(1, kTaskQueries / group);
    Index partial = 0;
    for (Index row = 0, length; row < rows; row += length) {
      for (length = 1; row + length < rows && tables[row + length] == tables[row] &&
                       positions[row + length] == positions[row] + length;)
        length++;
      for (Index head = 0; head < op.heads.keys; head++) {
        for (Index at = row; at < row + length; at += most_tokens) {
          const Index tokens = std::min(most_tokens, row + length - at);
          const Index begin = first_key(positions[at]) / kPageTokens * kPageTokens;
          const Index end = causal ? positions[at] + tokens : length;
          const Index span = length <= most_tokens ? kSplitKeys : end, parts = ceil_div(end - begin, span);
          for (Index part = 0; part < parts; part++) {
            visit(AttentionTask{at, tokens, head, begin + part * span, std::min(end, begin + (part + 1) * span), part,
                                parts, partial});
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
    float* partial_totals = scratch.take<float>(slots * padded);
    Softmax* partial_softmax = scratch.take<Softmax>(slots);

    parallel_for(count, [&](Index i) {
      const AttentionTask& task = tasks[i];
      if (task.parts > 1) return attend(task, partial_totals + task.partial * padded, partial_softmax + task.partial);
      Scratch own;
      float* totals = own.take<float>(task.tokens * group * padded);
      Softmax* softmax = own.take<Softmax>(task.tokens * group);
      attend(task, totals, softmax);
      for (Index q = 0; q < task.tokens * group; q++) write_result(task, q, totals + q * padded, softmax[q].total);
    });
    if (slots == 0) return;
    for_rows(count, group * padded, [&](Index i) {
      if (tasks[i].parts > 1 && tasks[i].part == 0)
        merge(tasks[i], partial_totals + tasks[i].partial * padded, partial_softmax + tasks[i].partial);
    });
  }
};

void attention(const Attention& op, Index rows) {
  with_float_type(op.cache.number, [&]<class T>(T) { Attender<T>{op, true}.run(rows); });
}

// Pages the keys and values in scratch memory, and attends with no causal mask.
void encoder_attention(const EncoderAttention& op, Index rows) {
  Scratch scratch;
  const Index sequence_pages = ceil_div(op.length, kPageTokens), page_count = rows / op.length * sequence_pages;
  int32_t *positions = scratch.take<int32_t>(rows), *tables = scratch.take<int32_t>(rows);
  int32_t* pages = scratch.take<int32_t>(page_count);
  for (Index row = 0; row < rows; row++)
    positions[row] = row % op.length, tables[row] = row / op.length * sequence_pages;
  for (Index page = 0; page < page_count; page++) pages[page] = page;
  const Batch batch{positions, tables, pages};
  const Cache cache{scratch.take<float>(page_count * op.heads.keys * head_page_elements(op.heads.size)),
                    Number::float32};
  rope({const_cast<float*>(op.qkv), nullptr, nullptr, nullptr, 0, op.heads, cache, batch}, rows);
  Attender<float>{{op.out, op.qkv, op.heads, cache, batch, op.scale, 0}, false}.run(rows);
}
