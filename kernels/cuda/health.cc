#include "kernels/cuda/health.h"

#include <thread>

namespace lockstep::cuda {

absl::Status StatusOf(cudaError_t error, std::string_view action) {
  if (error == cudaSuccess) return absl::OkStatus();
  return Error(error == cudaErrorMemoryAllocation
                   ? absl::StatusCode::kResourceExhausted
                   : absl::StatusCode::kInternal,
               "{} failed on the GPU: {} ({}).", action,
               cudaGetErrorString(error), cudaGetErrorName(error));
}

bool Health::Update(const absl::Status& status) {
  const std::lock_guard lock(mutex_);
  status_.Update(status);
  return status_.ok();
}

absl::Status Health::status() const {
  const std::lock_guard lock(mutex_);
  return status_;
}

Health::Clock::duration Health::Waited() const {
  const std::lock_guard lock(mutex_);
  return waiting_since_ ? Clock::now() - *waiting_since_ : Clock::duration();
}

// A sleep overshoots by about 100 µs, which only a long wait can afford.
void Health::Pause(Clock::duration waited) {
  if (waited < std::chrono::milliseconds(20)) {
    std::this_thread::yield();
  } else {
    std::this_thread::sleep_for(std::chrono::microseconds(20));
  }
}

void Health::SetWaitingSince(std::optional<Clock::time_point> time) {
  const std::lock_guard lock(mutex_);
  waiting_since_ = time;
}

}  // namespace lockstep::cuda
