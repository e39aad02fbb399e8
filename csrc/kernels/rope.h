// Rotary position embedding, fused with the write to the paged cache.
#pragma once

template <class T>
T* head_page(Cache cache, Heads heads, Index page, Index head) {
  return static_cast<T*>(cache.data) +
         (page * heads.keys + head) * (head_page_bytes(heads.size, sizeof(T)) / sizeof(T));
}

Index page_of(Batch batch, Index row) { return batch.pages[batch.tables[row] + batch.positions[row] / kPageTokens]; }

// For an 8-bit cache, writes the quantization scale of `x` [size], and returns its inverse. Otherwise returns 1.
template <class T>
INLINE float write_scale(const float* x, Index size, T* scales, Index slot) {
  if constexpr (sizeof(T) > 1) return 1;
  F32 largest = {};
  for (Index c = 0; c < size; c += kLanes) largest = max(largest, abs(load(x + c, size - c)));
  const float scale = max_of(largest) / (std::is_same_v<T, int8_t> ? 127 : 448) + 1e-30f;
  write(scales + slot * sizeof(float), scale);
  return 1 / scale;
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
  T* scales = page + (size + padded) * kPageTokens;
  const float key_inverse = write_scale(key, size, scales, slot),
              value_inverse = write_scale(value, size, scales, kPageTokens + slot);
  for (Index c = 0; c < size; c += kLanes) {
    T keys[kLanes];
    store(keys, load(key + c, size - c) * key_inverse);
    for (Index i = 0; i < std::min<Index>(kLanes, size - c); i++) page[(c + i) * kPageTokens + slot] = keys[i];
  }
  for (Index c = 0; c < padded; c += kLanes)
    store(page + size * kPageTokens + slot * padded + c, load(value + c, size - c) * value_inverse);
}

template <class T>
void rope_head(const Rope& op, Index row, Index head) {
  const auto [queries, keys, size] = op.heads;
  float* x = op.qkv + row * (queries + 2 * keys) * size;
  const auto norm_and_rotate = [&](float* values, const float* weight, const float* rotary) {
    if (weight) normalize({values, values, weight, nullptr, op.heads.size, op.eps, false});
    if (rotary) rotate_head(values, rotary + row * op.rope_dim, op.rope_dim / 2);
  };
  for (Index q = head * (queries / keys); q < (head + 1) * (queries / keys); q++)
    norm_and_rotate(x + q * size, op.query_norm, op.rotary);
  float *key = x + (queries + head) * size, *value = key + keys * size;
  norm_and_rotate(key, op.key_norm, op.rotary);
  norm_and_rotate(value, op.value_norm, nullptr);
  if (op.cache.data)
    write_token(head_page<T>(op.cache, op.heads, page_of(op.batch, row), head), op.batch.positions[row] % kPageTokens,
                key, value, size);
}

void rope(const Rope& op, Index rows) {
  with_cache_type(op.cache.number, [&]<class T>(T) {
    // By head and then by row, since the tokens of a page share the cache lines of its keys.
    for_rows(op.heads.keys * rows, op.heads.size * 16, [&](Index task) { rope_head<T>(op, task % rows, task / rows); });
  });
}
