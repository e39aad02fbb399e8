// Multi-head latent attention: projects hidden states to queries and cached latents, and unpacks those for attention.
#pragma once

template <class T>
T* latent_page(Cache cache, Index size, Index page) {
  return static_cast<T*>(cache.data) + page * (page_bytes(round_up(size, 16), sizeof(T)) / sizeof(T));
}

template <class T>
void write_latent(T* page, Index slot, const float* token, Index rank, Index size) {
  const Index padded = round_up(size, 16);
  T* scales = page + kPageTokens * padded;
  const F32 latent_inverse = splat(write_scale(token, rank, scales, slot));
  const F32 rope_inverse = splat(write_scale(token + rank, size - rank, scales, kPageTokens + slot));
  for (Index c = 0; c < padded; c += kLanes) {
    const F32 inverse = lane_numbers() < int32_t(rank - c) ? latent_inverse : rope_inverse;
    store(page + slot * padded + c, load(token + c, size - c) * inverse);
  }
}

template <class T>
void read_latent(float* latent, float* rope_key, const T* page, Index slot, Index rank, Index rope_dim) {
  const Index padded = round_up(rank + rope_dim, 16);
  const auto read_part = [&](float* to, const T* from, Index size, Index scale_slot) {
    const float scale = sizeof(T) == 1 ? read<float>(page + kPageTokens * padded + scale_slot * sizeof(float)) : 1;
    for (Index c = 0; c < size; c += kLanes) store(to + c, load(from + c, size - c) * scale, size - c);
  };
  read_part(latent, page + slot * padded, rank, slot);
  read_part(rope_key, page + slot * padded + rank, rope_dim, kPageTokens + slot);
}

// Writes a page of latents as floats, laid out as a head's keys and values. Many heads share the cost.
template <class T>
void unpack_latents(float* keys, const T* page, Index rank, Index size) {
  const Index padded = round_up(size, 16), value_width = round_up(rank, 16);
  const T* scales = page + kPageTokens * padded;
  for (Index slot = 0; slot < kPageTokens; slot++) {
    for (Index c = 0; c < padded; c += kLanes) {
      F32 value = load(page + slot * padded + c);
      if constexpr (sizeof(T) == 1)
        value *= lane_numbers() < int32_t(rank - c) ? splat(read<float>(scales + slot * sizeof(float)))
                                                    : splat(read<float>(scales + (kPageTokens + slot) * sizeof(float)));
      if (c < value_width) store(keys + size * kPageTokens + slot * value_width + c, value);
      UNROLL for (Index i = 0; i < kLanes; i++) if (c + i < size) keys[(c + i) * kPageTokens + slot] = value[i];
    }
  }
}

void latent_prepare(const LatentPrepare& op, Index rows) {
  Scratch scratch;
  const Index heads = op.heads, rank = op.rank, nope_dim = op.nope_dim, size = rank + op.rope_dim;
  const Index width = op.down.outputs, query_width = width - size;
  float *down = scratch.take<float>(rows * width), *query = down;
  Index query_stride = width;
  linear({down, op.x, op.down, Activation::none, 1, false}, rows);
  if (op.query_norm) {
    float* compressed = scratch.take<float>(rows * query_width);
    for_rows(rows, query_width, [&](Index row) {
      normalize(
          {compressed + row * query_width, down + row * width, op.query_norm, nullptr, query_width, op.eps, false});
    });
    query = scratch.take<float>(rows * (query_stride = op.query_up.outputs));
    linear({query, compressed, op.query_up, Activation::none, 1, false}, rows);
  }
  for_rows(rows, heads * (nope_dim + op.rope_dim) + size, [&](Index row) {
    const float *rotary = op.rotary + row * op.rope_dim, *projected = query + row * query_stride;
    for (Index head = 0; head < heads; head++) {
      float* out = op.queries + (row * heads + head) * (nope_dim + op.rope_dim);
      std::memcpy(out, projected + head * nope_dim, nope_dim * sizeof(float));
      std::memcpy(out + nope_dim, projected + heads * nope_dim + head * op.rope_dim, op.rope_dim * sizeof(float));
      rotate_head(out + nope_dim, rotary, op.rope_dim / 2);
    }
    float* token = down + row * width + query_width;
    normalize({token, token, op.latent_norm, nullptr, rank, op.eps, false});
    rotate_head(token + rank, rotary, op.rope_dim / 2);
    with_cache_type(op.cache.number, [&]<class T>(T) {
      write_latent(latent_page<T>(op.cache, size, page_of(op.batch, row)), op.batch.positions[row] % kPageTokens, token,
                   rank, size);
    });
  });
}
