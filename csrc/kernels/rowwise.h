// Ops that treat each row alone: embedding, norms, gates and rotary angles.
#pragma once

// Calls `visit(row)`, in tasks big enough to be worth handing to another thread.
template <class Visit>
void for_rows(Index rows, Index elements_per_row, const Visit& visit) {
  const Index task_rows = ceil_div(8192, elements_per_row);
  parallel_for(ceil_div(rows, task_rows), [&](Index task) {
    for (Index row = task * task_rows; row < std::min(rows, (task + 1) * task_rows); row++) visit(row);
  });
}

INLINE void store_or_add(float* out, F32 value, Index count, bool accumulate) {
  store(out, accumulate ? value + load(out, count) : value, count);
}

void embed(const Embed& op, Index rows) {
  with_float_type(op.number, [&]<class T>(T) {
    for_rows(rows, op.width, [&](Index row) {
      const T* entry = static_cast<const T*>(op.table) + op.ids[row] * op.width;
      for (Index c = 0; c < op.width; c += kLanes)
        store_or_add(op.out + row * op.width + c, load(entry + c, op.width - c) * op.scale, op.width - c,
                     op.accumulate);
    });
  });
}

// Normalizes the group that starts at column `first` of a row.
void normalize(const Norm& op, Index row = 0, Index first = 0) {
  const Index width = op.group;
  const float* x = op.x + row * op.width + first;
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
    F32 value = (load(x + c, width - c) - mean) * factor * load(op.weight + first + c, width - c);
    if (op.bias) value += load(op.bias + first + c, width - c);
    store_or_add(op.out + row * op.width + first + c, value, width - c, op.accumulate);
  }
}

void norm(const Norm& op, Index rows) {
  for_rows(rows, op.width, [&](Index row) {
    for (Index first = 0; first < op.width; first += op.group) normalize(op, row, first);
  });
}

void blend(const Blend& op, Index rows) {
  with_activation(op.activation, [&]<Activation kActivation>() {
    for_rows(rows, op.width, [&](Index row) {
      const float* gate = op.gate ? op.gate + row * op.gate_stride : nullptr;
      for (Index c = 0, left = op.width; left > 0; c += kLanes, left -= kLanes) {
        F32 value = load(op.x + row * op.x_stride + c, left);
        value = (gate ? gated_input<kActivation>(value) : value) * op.scale;
        if (gate) value *= activate<kActivation>(op.one_gate ? splat(*gate) : load(gate + c, left));
        store_or_add(op.out + row * op.out_stride + c, value, left, op.accumulate);
      }
    });
  });
}

void rotary(const Rotary& op, Index rows) {
  for_rows(rows, op.count * 32, [&](Index row) {
    float* out = op.out + row * 2 * op.count;
    for (Index i = 0; i < op.count; i++) {
      float angle = 0;
      for (Index axis = 0; axis < op.axes; axis++)
        angle += op.positions[row * op.axes + axis] * op.frequencies[axis * op.count + i];
      out[i] = __builtin_cosf(angle) * op.scale;
      out[op.count + i] = __builtin_sinf(angle) * op.scale;
    }
  });
}
