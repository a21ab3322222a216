#include "kernels/cpu/thread_pool.h"

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace lockstep::cpu {
namespace {

// The next op usually comes within microseconds, sooner than a sleeping thread
// wakes. Yielding lets communication have the core meanwhile.
void WaitWhileEqual(const std::atomic<int32_t>& value, int32_t old) {
  constexpr int kYieldsBeforeSleep = 400;
  for (int i = 0; i < kYieldsBeforeSleep; ++i) {
    if (value.load() != old) return;
    std::this_thread::yield();
  }
  value.wait(old);
}

}  // namespace

void FlushSubnormalsToZero() {
#ifdef __x86_64__
  constexpr unsigned kFlushToZeroAndDenormalsAreZero = 0x8040;
  _mm_setcsr(_mm_getcsr() | kFlushToZeroAndDenormalsAreZero);
#endif
}

ThreadPool::ThreadPool(int threads) {
  for (int thread = 1; thread < threads; ++thread) {
    helpers_.emplace_back([this, thread] {
      FlushSubnormalsToZero();
      while (unclaimed_.load() != kShutDown) {
        RunUnclaimedTasks(thread);
        WaitWhileEqual(unclaimed_, 0);
      }
    });
  }
}

ThreadPool::~ThreadPool() {
  unclaimed_.store(kShutDown);
  unclaimed_.notify_all();
}

void ThreadPool::ForEach(int64_t count, Task task) {
  if (count <= 1 || helpers_.empty()) {
    for (int64_t i = 0; i < count; ++i) task(i, 0);
    return;
  }
  task_ = &task;
  count_ = static_cast<int32_t>(count);
  unfinished_.store(count_);
  unclaimed_.store(count_);
  unclaimed_.notify_all();
  RunUnclaimedTasks(0);
  for (int32_t left = unfinished_.load(); left != 0;
       left = unfinished_.load()) {
    WaitWhileEqual(unfinished_, left);
  }
}

void ThreadPool::RunUnclaimedTasks(int thread) {
  for (int32_t left = unclaimed_.load(); left > 0; left = unclaimed_.load()) {
    if (!unclaimed_.compare_exchange_weak(left, left - 1)) continue;
    (*task_)(count_ - left, thread);
    if (unfinished_.fetch_sub(1) == 1) unfinished_.notify_all();
  }
}

}  // namespace lockstep::cpu
