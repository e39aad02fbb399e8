#include "threads.h"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <new>
#include <thread>
#include <vector>

namespace treadle {
namespace {

constexpr int kSpinsBeforeYield = 256;
constexpr auto kIdleBeforeSleep = std::chrono::milliseconds(2);  // longer than the gap between two steps

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("isb");
#endif
}

// One thread's unclaimed tasks. It takes the first, and other threads steal the last.
struct alignas(128) TaskRange {
  std::atomic<uint64_t> range{0};  // first in the low half, end in the high half

  Index claim(bool own) {
    uint64_t seen = range.load(std::memory_order_relaxed);
    while (uint32_t(seen) < seen >> 32) {
      if (range.compare_exchange_weak(seen, own ? seen + 1 : seen - (uint64_t{1} << 32), std::memory_order_acquire))
        return own ? uint32_t(seen) : (seen >> 32) - 1;
    }
    return -1;
  }
};

// A work-stealing pool. A job ends when its tasks do, with no barrier for the threads. So a slow core does less of the
// work, and a descheduled thread delays nothing unless it is inside a task.
class Pool {
 public:
  explicit Pool(int threads) : threads_(threads), ranges_(threads) {
    for (int self = 1; self < threads; self++) std::thread([this, self] { worker_loop(self); }).detach();
  }

  void run(Index count, void (*task)(const void*, Index), const void* context) {
    task_ = task;
    context_ = context;
    unfinished_.store(count, std::memory_order_relaxed);
    for (int t = 0; t < threads_; t++) {
      const uint64_t first = ceil_div(count * t, threads_), end = ceil_div(count * (t + 1), threads_);
      ranges_[t].range.store(end << 32 | first, std::memory_order_release);
    }
    generation_++;
    if (sleepers_ > 0) {
      std::lock_guard lock(mutex_);
      wake_.notify_all();
    }
    work(0);
    for (int spins = 0; unfinished_.load(std::memory_order_acquire) > 0; spins++)
      spins < kSpinsBeforeYield ? relax() : std::this_thread::yield();
    if (out_of_memory_.exchange(false)) throw std::bad_alloc();
  }

 private:
  void work(int self) {
    Index finished = 0;
    for (int offset = 0; offset < threads_; offset++) {
      TaskRange& tasks = ranges_[(self + offset) % threads_];
      for (Index index; (index = tasks.claim(offset == 0)) >= 0; finished++) {
        try {
          task_(context_, index);  // read only after a claim, which keeps the job from ending
        } catch (const std::bad_alloc&) {
          out_of_memory_ = true;
        }
      }
    }
    if (finished) unfinished_.fetch_sub(finished, std::memory_order_release);
  }

  void worker_loop(int self) {
    for (uint64_t seen = 0;;) {
      await_job_after(seen);
      seen = generation_;
      work(self);
    }
  }

  void await_job_after(uint64_t seen) {
    const auto is_new = [&] { return generation_ != seen; };
    for (int spins = 0; spins < kSpinsBeforeYield; spins++) {
      if (is_new()) return;
      relax();
    }
    const auto deadline = std::chrono::steady_clock::now() + kIdleBeforeSleep;
    while (std::chrono::steady_clock::now() < deadline) {
      if (is_new()) return;
      std::this_thread::yield();
    }
    std::unique_lock lock(mutex_);
    sleepers_++;
    wake_.wait(lock, is_new);
    sleepers_--;
  }

  const int threads_;
  std::vector<TaskRange> ranges_;
  alignas(128) std::atomic<uint64_t> generation_{0};
  void (*task_)(const void*, Index) = nullptr;
  const void* context_ = nullptr;
  alignas(128) std::atomic<Index> unfinished_{0};
  alignas(128) std::atomic<int> sleepers_{0};
  std::atomic<int> out_of_memory_{false};  // not bool: on RISC-V, GCC 12 needs a library for one-byte atomics
  std::mutex mutex_;
  std::condition_variable wake_;
};

int wanted_threads = 1;
Pool* pool = nullptr;  // never destroyed: its threads outlive static destructors

// A forked child has none of the pool's threads, so it starts its own.
[[maybe_unused]] const int fork_handler = pthread_atfork(nullptr, nullptr, [] { pool = nullptr; });

// A thread's stack of scratch buffers. Its nth live allocation always reuses the nth buffer, which only grows.
struct Buffers {
  struct alignas(64) Line {
    char bytes[64];
  };
  struct Buffer {
    std::unique_ptr<Line[]> lines;
    size_t count = 0;
  };
  std::vector<Buffer> stack;
  size_t used = 0;
};
thread_local Buffers buffers;

}  // namespace

void set_thread_count(int count) {
  if (!pool) wanted_threads = std::max(count, 1);
}

int thread_count() { return wanted_threads; }

void run_tasks(Index count, void (*task)(const void*, Index), const void* context) {
  if (count == 1) return task(context, 0);
  if (!pool) pool = new Pool(wanted_threads);
  if (count > 0) pool->run(count, task, context);
}

Scratch::Scratch() : mark_(buffers.used) {}
Scratch::~Scratch() { buffers.used = mark_; }

void* Scratch::take_bytes(size_t bytes) {
  Buffers& own = buffers;
  if (own.used == own.stack.size()) own.stack.emplace_back();
  Buffers::Buffer& buffer = own.stack[own.used++];
  const size_t count = ceil_div(bytes, sizeof(Buffers::Line));
#if defined(__SANITIZE_ADDRESS__)
  buffer.count = 0;  // an exact fit, so that an overrun is caught
#endif
  if (buffer.count < count) {
    buffer.lines.reset(new Buffers::Line[count]);
    buffer.count = count;
  }
  return buffer.lines.get();
}

}  // namespace treadle
