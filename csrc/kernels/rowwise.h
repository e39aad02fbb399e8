// Ops that treat each row alone: embedding, norms and rotary angles.
#pragma once

// Calls `visit(row)`, in tasks big enough to be worth handing to another thread.
template <class Visit>
void for_rows(Index rows, Index elements_per_row, const Visit& visit) {
  const Index each = ceil_div(8192, elements_per_row);
  parallel_for(ceil_div(rows, each), [&](Index task) {
    for (Index row = task * each; row < std::min(rows, (task + 1) * each); row++) visit(row);
  });
}

void embed(const Embed& op, Index rows) {
  with_float_type(op.number, [&]<class T>(T) {
    for_rows(rows, op.width, [&](Index row) {
      const T* entry = static_cast<const T*>(op.table) + op.ids[row] * op.width;
      for (Index c = 0; c < op.width; c += kLanes)
        store(op.out + row * op.width + c, load(entry + c, op.width - c) * op.scale, op.width - c);
    });
  });
}

void normalize_row(const Norm& op, Index row) {
  const Index width = op.width;
  const float* x = op.x + row * width;
  F32 sums = {}, squares = {};
  if (op.centred) {
    for (Index c = 0; c < width; c += kLanes) sums += load(x + c, width - c);
  }
  const float mean = sum_of(sums) / width;
  for (Index c = 0; c < width; c += kLanes) {
    const F32 centred = lane_numbers() < int32_t(width - c) ? load(x + c, width - c) - mean : F32{};
    squares += centred * centred;
  }
  const float factor = 1 / __builtin_sqrtf(sum_of(squares) / width + op.eps);
  for (Index c = 0; c < width; c += kLanes) {
    F32 value = (load(x + c, width - c) - mean) * factor * load(op.weight + c, width - c);
    if (op.bias) value += load(op.bias + c, width - c);
    store(op.out + row * width + c, value, width - c);
  }
}

void norm(const Norm& op, Index rows) {
  for_rows(rows, op.width, [&](Index row) { normalize_row(op, row); });
}

void rotary(const Rotary& op, Index rows) {
  for_rows(rows, op.count * 32, [&](Index row) {
    float* out = op.out + row * 2 * op.count;
    for (Index i = 0; i < op.count; i++) {
      const float angle = op.positions[row] * op.frequencies[i];
      out[i] = __builtin_cosf(angle) * op.scale;
      out[op.count + i] = __builtin_sinf(angle) * op.scale;
    }
  });
}
