// The thread pool and the scratch memory that kernels share. One op runs at a time.
#pragma once
#include "ops.h"

namespace treadle {

// Takes effect only before the first op.
void set_thread_count(int count);
int thread_count();

void run_tasks(Index count, void (*task)(const void* context, Index index), const void* context);

// Each thread starts on its own range of consecutive indices, so it reads weights sequentially.
template <class Task>
void parallel_for(Index count, const Task& task) {
  run_tasks(
      count, [](const void* context, Index index) { (*static_cast<const Task*>(context))(index); }, &task);
}

// The calling thread's scratch memory, aligned to a cache line. It is released when the scope ends.
class Scratch {
 public:
  Scratch();
  ~Scratch();
  Scratch(const Scratch&) = delete;

  template <class T>
  [[gnu::always_inline]] T* take(Index count) {
    return static_cast<T*>(take_bytes(count * sizeof(T)));
  }

 private:
  void* take_bytes(size_t bytes);
  size_t mark_;
};

}  // namespace treadle
