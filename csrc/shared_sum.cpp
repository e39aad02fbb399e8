#include "shared_sum.h"

#include <algorithm>
#include <chrono>
#include <cstring>
#include <thread>

#include "threads.h"

namespace treadle {
namespace {

constexpr Index kTaskFloats = 8192, kBlockFloats = 512;
constexpr int kSpinsBeforeYield = 2000;
constexpr auto kWaitBeforeSleep = std::chrono::milliseconds(5);

void await(const uint64_t* flag, uint64_t round) {
  const auto reached = [&] { return __atomic_load_n(flag, __ATOMIC_ACQUIRE) >= round; };
  for (int spins = 0; spins < kSpinsBeforeYield; spins++) {
    if (reached()) return;
  }
  const auto deadline = std::chrono::steady_clock::now() + kWaitBeforeSleep;
  while (!reached()) {
    if (std::chrono::steady_clock::now() < deadline) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(std::chrono::microseconds(100));
    }
  }
}

template <class Task>
void for_ranges(Index count, const Task& task) {
  parallel_for(ceil_div(count, kTaskFloats),
               [&](Index i) { task(i * kTaskFloats, std::min(count, (i + 1) * kTaskFloats)); });
}

}  // namespace

// A rank's flag counts the rounds that it has published. Rounds use its two slots in turn, so one wait a round is
// enough: by the time a slot is written again, everyone has published the round between, and so has read this one.
void SharedSum::operator()(float* out, const float* x, Index count, bool accumulate) const {
  const auto flag = [&](Index owner) { return reinterpret_cast<uint64_t*>(memory + owner * kFlagBytes); };
  const Index capacity = slot_floats();
  for (Index done = 0; done < count; done += capacity) {
    const uint64_t round = *flag(rank) + 1;
    float* slots = reinterpret_cast<float*>(memory + ranks * kFlagBytes) + round % 2 * ranks * capacity;
    for_ranges(std::min(count - done, capacity), [&](Index first, Index end) {
      std::memcpy(slots + rank * capacity + first, x + done + first, (end - first) * sizeof(float));
    });
    __atomic_store_n(flag(rank), round, __ATOMIC_RELEASE);
    for (Index other = 0; other < ranks; other++) await(flag(other), round);
    for_ranges(std::min(count - done, capacity), [&](Index first, Index end) {
      for (; first < end; first += kBlockFloats) {
        const Index size = std::min(kBlockFloats, end - first);
        if (!accumulate) std::memset(out + done + first, 0, size * sizeof(float));
        for (Index other = 0; other < ranks; other++) {
          const float* part = slots + other * capacity + first;
          for (Index i = 0; i < size; i++) out[done + first + i] += part[i];
        }
      }
    });
  }
}

}  // namespace treadle
