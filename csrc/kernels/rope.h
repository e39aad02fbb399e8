// Rotary position embedding, fused with the write to the paged cache.
#pragma once

template <class T>
T* head_page(Cache cache, Heads heads, Index page, Index head) {
  return static_cast<T*>(cache.data) + (page * heads.keys + head) * head_page_elements(heads.size);
}

void rotate_head(float* x, const float* rotary, Index half) {
  for (Index c = 0; c < half; c += kLanes) {
    const Index left = half - c;
    const F32 a = load(x + c, left), b = load(x + half + c, left);
    const F32 cos = load(rotary + c, left), sin = load(rotary + half + c, left);
    store(x + c, a * cos - b * sin, left);
    store(x + half + c, b * cos + a * sin, left);
  }
}

template <class T>
void write_token(T* page, Index slot, const float* key, const float* value, Index size) {
  const Index padded = round_up(size, 16);
  for (Index c = 0; c < size; c += kLanes) {
    T keys[kLanes];
    store(keys, load(key + c, size - c));
    for (Index i = 0; i < std::min<Index>(kLanes, size - c); i++) page[(c + i) * kPageTokens + slot] = keys[i];
  }
  for (Index c = 0; c < padded; c += kLanes)
    store(page + size * kPageTokens + slot * padded + c, load(value + c, size - c));
}

template <class T>
void rope_head(const Rope& op, Index row, Index head) {
  const auto [queries, keys, size] = op.heads;
  float* x = op.qkv + row * (queries + 2 * keys) * size;
  const auto turn = [&](float* values, const float* weight) {
    if (weight) normalize_row({values, values, weight, nullptr, op.heads.size, op.eps, false}, 0);
    if (op.rotary) rotate_head(values, op.rotary + row * op.heads.size, op.heads.size / 2);
  };
  for (Index q = head * (queries / keys); q < (head + 1) * (queries / keys); q++) turn(x + q * size, op.query_norm);
  float* key = x + (queries + head) * size;
  turn(key, op.key_norm);
  const Index position = op.batch.positions[row], page = op.batch.pages[op.batch.tables[row] + position / kPageTokens];
  write_token(head_page<T>(op.cache, op.heads, page, head), position % kPageTokens, key, key + keys * size, size);
}

void rope(const Rope& op, Index rows) {
  with_float_type(op.cache.number, [&]<class T>(T) {
    // By head and then by row, since the tokens of a page share the cache lines of its keys.
    for_rows(op.heads.keys * rows, op.heads.size * 16, [&](Index task) { rope_head<T>(op, task % rows, task / rows); });
  });
}
