#pragma once

#include <atomic>
#include <cstdint>
#include <thread>
#include <vector>

#include "absl/functional/function_ref.h"

namespace lockstep::cpu {

// Runs the tasks of one op on the calling thread and `threads - 1` others.
// Tasks are claimed one by one, so a thread that the system has put aside holds
// up only the task that it has.
// Threading: one thread calls ForEach, and not from inside a task.
class ThreadPool {
 public:
  using Task = absl::FunctionRef<void(int64_t task, int thread)>;

  explicit ThreadPool(int threads);
  ~ThreadPool();

  int threads() const { return static_cast<int>(helpers_.size()) + 1; }

  // Starts tasks [0, count) in order, and returns when all have ended.
  void ForEach(int64_t count, Task task);

 private:
  static constexpr int32_t kShutDown = -1;

  void RunUnclaimedTasks(int thread);

  // A helper reads these two only while it holds a task, when they are fixed.
  const Task* task_ = nullptr;
  int32_t count_ = 0;
  alignas(64) std::atomic<int32_t> unclaimed_ = 0;
  alignas(64) std::atomic<int32_t> unfinished_ = 0;
  std::vector<std::jthread> helpers_;
};

// Makes this thread treat FP32 subnormals as zero. Softmax tails and Adam's
// second moment produce them, and many x86 cores take 100 times as long on one.
void FlushSubnormalsToZero();

}  // namespace lockstep::cpu
