#pragma once

#include <functional>
#include <vector>

#include "base/random.h"
#include "kernels/cuda/cuda_device.h"

namespace lockstep::cuda {

// Random operands and a timer, for comparing kernels before a job starts.
// Ownership: borrows the device, and owns its tensors' memory.
class TrialBench {
 public:
  // To win by more than the timer's noise, a kernel may take at most this share
  // of another's time.
  static constexpr double kWinningShare = 0.98;

  explicit TrialBench(CudaDevice& device)
      : device_(device), stream_(device.CreateStream(StreamRole::kCompute)) {}

  Stream& stream() { return *stream_; }
  // For work whose refusal must not stick to the device, as a stream's would.
  const Queue& queue() const {
    return static_cast<const CudaStream&>(*stream_).queue();
  }

  // Both are dense. Zeros would draw less power than real values, and run
  // faster.
  absl::StatusOr<Tensor> Zeros(DType dtype, int64_t rows, int64_t cols);
  absl::StatusOr<Tensor> Normal(DType dtype, int64_t rows, int64_t cols);

  // The seconds that the device takes for what `queue_work` queues.
  absl::StatusOr<double> Time(const std::function<absl::Status()>& queue_work,
                              int runs = 3);

 private:
  CudaDevice& device_;
  Random random_{1};
  std::vector<Memory> memory_;
  std::unique_ptr<Stream> stream_;
};

}  // namespace lockstep::cuda
