// Latent attention in its two forms: absorbed for a few rows of a sequence, and expanded for many.
#pragma once

constexpr Index kExpandedKeys = 2 * kKeyBlock;  // tokens expanded at once, which bounds the scratch memory

// The op for its rows from `first` on.
LatentAttention from_row(LatentAttention op, Index first) {
  op.out += first * op.values.experts * op.values.outputs;
  op.queries += first * op.absorb.experts * (op.absorb.inputs + op.rope_dim);
  op.batch = {op.batch.positions + first, op.batch.tables + first, op.batch.pages};
  return op;
}

void attend_absorbed(const LatentAttention& op, Index rows) {
  if (rows == 0) return;
  Scratch scratch;
  const Index heads = op.absorb.experts, nope_dim = op.absorb.inputs, rank = op.absorb.outputs;
  const Index query_size = nope_dim + op.rope_dim, size = rank + op.rope_dim;
  float *queries = scratch.take<float>(rows * heads * size), *latents = scratch.take<float>(rows * heads * rank);
  linear_by_head({queries, op.queries, op.absorb, query_size, size}, rows);
  for_rows(rows * heads, op.rope_dim, [&](Index i) {
    std::memcpy(queries + i * size + rank, op.queries + i * query_size + nope_dim, op.rope_dim * sizeof(float));
  });
  attention({latents, queries, {heads, 1, size}, op.cache, op.batch, op.scale, 0, nullptr, rank, op.invariant}, rows);
  linear_by_head({op.out, latents, op.values}, rows);
}

// Attends for the rows of one sequence.
struct ExpandedAttention {
  const LatentAttention& op;
  Index heads = op.absorb.experts, nope_dim = op.absorb.inputs, rank = op.absorb.outputs;
  Index value_size = op.values.outputs, padded = round_up(value_size, 16);
  Index size = nope_dim + op.rope_dim, query_width = round_up(size, 16), page_floats = kPageTokens * (size + padded);

  // Writes `count` tokens from `first` on as `pages` [heads][kExpandedKeys / kPageTokens] of keys and values.
  void expand(float* pages, Index first, Index count) const {
    Scratch scratch;
    float *latents = scratch.take<float>(count * rank), *rope_keys = scratch.take<float>(count * op.rope_dim);
    float* expanded = scratch.take<float>(count * op.expand.outputs);
    with_cache_type(op.cache.number, [&]<class T>(T) {
      for_rows(count, rank, [&](Index i) {
        const Index page = op.batch.pages[op.batch.tables[0] + (first + i) / kPageTokens];
        read_latent(latents + i * rank, rope_keys + i * op.rope_dim, latent_page<T>(op.cache, rank + op.rope_dim, page),
                    (first + i) % kPageTokens, rank, op.rope_dim);
      });
    });
    linear({expanded, latents, op.expand, Activation::none, 1, false}, count);
    for_rows(heads * count, size + padded, [&](Index task) {
      const Index head = task / count, i = task % count, slot = i % kPageTokens;
      const float* token = expanded + (i * heads + head) * (nope_dim + value_size);
      float* page = pages + (head * kExpandedKeys + i) / kPageTokens * page_floats;
      for (Index c = 0; c < nope_dim; c++) page[c * kPageTokens + slot] = token[c];
      for (Index c = 0; c < op.rope_dim; c++)
        page[(nope_dim + c) * kPageTokens + slot] = rope_keys[i * op.rope_dim + c];
      for (Index c = 0; c < padded; c += kLanes)
        store(page + size * kPageTokens + slot * padded + c, load(token + nope_dim + c, value_size - c));
    });
  }

  // One head's block of expanded tokens from `first` on, out of `count`.
  KeyBlock<float> key_block(const float* pages, Index head, Index first, Index count) const {
    KeyBlock<float> block{{}, 0, size, padded};
    for (Index p = 0; p < 2 * kBlockPages; p++) {
      const Index token = std::min(first + p * kPageTokens, count - 1);
      block.pages[p] = pages + (head * kExpandedKeys + token) / kPageTokens * page_floats;
    }
    return block;
  }

  void run(Index rows) const {
    Scratch scratch;
    // These three are ordered by head and then by row.
    float *queries = scratch.take<float>(heads * rows * query_width), *acc = scratch.take<float>(heads * rows * padded);
    OnlineSoftmax* softmax = scratch.take<OnlineSoftmax>(heads * rows);
    for_rows(heads * rows, size, [&](Index q) {
      const float* query = op.queries + (q % rows * heads + q / rows) * size;
      for (Index c = 0; c < query_width; c += kLanes)
        store(queries + q * query_width + c, load(query + c, size - c) * op.scale);
      std::memset(acc + q * padded, 0, padded * sizeof(float));
      softmax[q] = {};
    });

    float* pages = scratch.take<float>(heads * kExpandedKeys / kPageTokens * page_floats);
    const Index start = op.batch.positions[0], tasks = ceil_div(rows, kTaskQueries);
    for (Index first = 0; first < start + rows; first += kExpandedKeys) {
      const Index count = std::min(kExpandedKeys, start + rows - first);
      expand(pages, first, count);
      parallel_for(heads * tasks, [&](Index task) {
        const Index head = task / tasks, begin = task % tasks * kTaskQueries;
        const Index end = std::min(rows, begin + kTaskQueries);
        for (Index at = 0; at < count; at += kKeyBlock) {
          KeyBlock<float> block = key_block(pages, head, at, count);
          for (Index row = begin; row < end; row += kQueryTile) {
            const Index tile = std::min<Index>(kQueryTile, end - row), q = head * rows + row;
            const Index visible = start + row + 1 - first - at;  // to the tile's first row
            block.count = std::min(kKeyBlock, visible + tile - 1);
            block.attend(queries + q * query_width, tile, acc + q * padded, [&](float* scores, int r) {
              return softmax[q + r].update(scores, block.count, 0, std::min(block.count, visible + r));
            });
          }
        }
      });
    }

    for_rows(heads * rows, value_size, [&](Index q) {
      float* out = op.out + (q % rows * heads + q / rows) * value_size;
      for (Index c = 0; c < value_size; c += kLanes)
        store(out + c, load(acc + q * padded + c) * (1 / softmax[q].total), value_size - c);
    });
  }
};

void latent_attention(const LatentAttention& op, Index rows) {
  Index done = 0;
  for (Index row = 0, length; row < rows; row += length) {
    length = run_length(op.batch, row, rows);
    if (op.invariant || op.expand_from == 0 || length < op.expand_from) continue;
    attend_absorbed(from_row(op, done), row - done);
    ExpandedAttention{from_row(op, row)}.run(length);
    done = row + length;
  }
  attend_absorbed(from_row(op, done), rows - done);
}
