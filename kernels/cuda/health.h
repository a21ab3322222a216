// What has gone wrong on a GPU, for the thread that queues its work and for any
// that watches it.
#pragma once

#include <cuda_runtime_api.h>

#include <chrono>
#include <mutex>
#include <optional>
#include <string_view>

#include "base/status.h"

namespace lockstep::cuda {

// "<action> failed on the GPU: <CUDA's words>.", or OK.
absl::Status StatusOf(cudaError_t error, std::string_view action);

// The first failure sticks for the whole device, as CUDA's own do.
// Threading: any thread may call any method.
class Health {
 public:
  using Clock = std::chrono::steady_clock;

  // Whether all is still well.
  bool Update(const absl::Status& status);
  bool Update(cudaError_t error, std::string_view action) {
    return Update(StatusOf(error, action));
  }
  absl::Status status() const;
  bool ok() const { return status().ok(); }

  // Calls `done` until it says so or a failure is recorded. Unlike a blocking
  // call, this lets a watcher end a wait for a peer that is gone.
  template <typename Done>
  absl::Status Await(const Done& done) {
    const Clock::time_point start = Clock::now();
    SetWaitingSince(start);
    while (ok() && !done()) Pause(Clock::now() - start);
    SetWaitingSince(std::nullopt);
    return status();
  }

  // For how long the current Await has run; zero if there is none.
  Clock::duration Waited() const;

 private:
  static void Pause(Clock::duration waited);
  void SetWaitingSince(std::optional<Clock::time_point> time);

  mutable std::mutex mutex_;
  absl::Status status_;
  std::optional<Clock::time_point> waiting_since_;
};

}  // namespace lockstep::cuda
