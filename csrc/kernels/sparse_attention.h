// Block-sparse attention. A tile holds only queries that see its keys, so the pattern needs no mask, and the pages of a
// block that none of a task's queries see are not read.
#pragma once

template <class T>
struct AttentionKernel;

// A task whose keys are all local is dense. But that path sums in another order, so an invariant op never takes it.
bool is_sparse(const Attention& op, const AttentionTask& task) {
  const Index block = op.sparsity.block, last_position = op.batch.positions[task.row + task.tokens - 1];
  return op.invariant || last_position / block - task.begin / block >= op.sparsity.local;
}

// One task. Its queries are ordered by head here, so that those which see a block are consecutive.
template <class T>
struct SparseTask {
  const AttentionKernel<T>& kernel;
  const AttentionTask& task;
  const Attention& op = kernel.op;
  const BlockSparsity& pattern = op.sparsity;

  struct Query {
    Index head, position, begin, end;
    Index first_local;  // the first block that it sees whatever its head
  };

  bool is_vertical(Index block, Index head) const {
    return (block + pattern.offset + head * pattern.step) % pattern.stride == 0;
  }

  Index first_local(Index position) const { return position / pattern.block + 1 - pattern.local; }

  // The first key from `key` on that any query may see, or the task's end.
  Index next_seen(Index key) const {
    for (; key < task.end; key = (key / pattern.block + 1) * pattern.block) {
      if (key / pattern.block >= first_local(op.batch.positions[task.row])) return key;
      for (Index h = 0; h < kernel.group; h++)
        if (is_vertical(key / pattern.block, task.head * kernel.group + h)) return key;
    }
    return task.end;
  }

  // The end of the keys that are scored together with `key`.
  Index stop_after(Index key) const {
    return std::min({task.end, (key / pattern.block + 1) * pattern.block, (key / kKeyBlock + 1) * kKeyBlock});
  }

  // Lists the pages of the keys from `first` to `stop_after(first)`. The last one repeats.
  void list_pages(const T** pages, Index first) const {
    const int32_t* table = op.batch.pages + op.batch.tables[task.row];
    const Index last = (stop_after(first) - 1) / kPageTokens;
    for (Index p = 0; p < kBlockPages; p++)
      pages[p] = head_page<T>(op.cache, op.heads, table[std::min(first / kPageTokens + p, last)], task.head);
  }

  // As `AttentionKernel::attend`, with the results in its order.
  [[gnu::noinline]] void attend(float* results, OnlineSoftmax* totals) const {
    Scratch scratch;
    const Index count = task.tokens * kernel.group, size = kernel.size, padded = kernel.padded;
    float *vectors = scratch.take<float>(count * padded), *acc = scratch.take<float>(count * padded);
    OnlineSoftmax* softmax = scratch.take<OnlineSoftmax>(count);
    Query* queries = scratch.take<Query>(count);
    std::memset(acc, 0, count * padded * sizeof(float));
    for (Index q = 0; q < count; q++) {
      const Index row = task.row + q % task.tokens, head = task.head * kernel.group + q / task.tokens;
      const Index position = op.batch.positions[row];
      const float* vector = op.qkv + (row * (op.heads.queries + 2 * op.heads.keys) + head) * size;
      for (Index c = 0; c < padded; c += kLanes) store(vectors + q * padded + c, load(vector + c, size - c) * op.scale);
      queries[q] = {head, position, kernel.first_key(position), kernel.reach[row] + 1, first_local(position)};
      softmax[q] = op.sinks && task.part == 0 ? OnlineSoftmax{op.sinks[head], 1} : OnlineSoftmax{};
    }
    for (Index first = next_seen(task.begin), next; first < task.end; first = next) {
      const Index stop = stop_after(first), block = first / pattern.block;
      next = next_seen(stop);
      KeyBlock<T> keys{{}, 0, size, padded};
      list_pages(keys.pages, first), list_pages(keys.pages + kBlockPages, next < task.end ? next : first);
      const auto sees = [&](const Query& query) {
        return query.end > first && (block >= query.first_local || is_vertical(block, query.head));
      };
      for (Index q = 0, rows; q < count; q += std::max<Index>(rows, 1)) {
        Index end = first;
        for (rows = 0; rows < kQueryTile && q + rows < count && sees(queries[q + rows]); rows++)
          end = std::max(end, queries[q + rows].end);
        keys.count = std::min(end, stop) - first;
        keys.attend(vectors + q * padded, rows, acc + q * padded, [&](float* scores, int r) {
          const Query& query = queries[q + r];
          if (op.cap || op.slopes) adjust_scores(op, scores, keys.count, query.head, query.end - 1 - first);
          if (op.distance_bias) add_distance_bias(op, scores, keys.count, query.head, first - query.position);
          return softmax[q + r].update(scores, keys.count, query.begin - first, std::min(query.end, stop) - first);
        });
      }
    }
    for (Index q = 0; q < count; q++) {
      const Index by_token = q % task.tokens * kernel.group + q / task.tokens;
      std::memcpy(results + by_token * padded, acc + q * padded, padded * sizeof(float));
      totals[by_token] = softmax[q];
    }
  }
};
