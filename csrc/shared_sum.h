// An all-reduce between the processes of one host, through memory that they share.
#pragma once
#include "ops.h"

namespace treadle {

// Every process makes the same calls in the same order, and gets the same bits. The memory starts as zeros.
// A call has no timeout: the launcher ends all the processes when one dies.
struct SharedSum {
  static constexpr Index kFlagBytes = 128;

  uint8_t* memory;  // a flag for each rank, and then two slots for each
  Index bytes, rank, ranks;

  Index slot_floats() const { return (bytes / ranks - kFlagBytes) / (2 * kFlagBytes) * (kFlagBytes / sizeof(float)); }

  // out = (or +=) the sum of every process's x
  void operator()(float* out, const float* x, Index count, bool accumulate) const;
};

}  // namespace treadle
