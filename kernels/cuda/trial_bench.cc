#include "kernels/cuda/trial_bench.h"

namespace lockstep::cuda {

absl::StatusOr<Tensor> TrialBench::Zeros(DType dtype, int64_t rows,
                                         int64_t cols) {
  ASSIGN_OR_RETURN(Memory memory,
                   device_.Allocate(rows * cols * SizeOf(dtype)));
  return Tensor::Dense(memory_.emplace_back(std::move(memory)).get(), dtype,
                       rows, cols);
}

// Drawing every value would take seconds, so they repeat with a prime period.
absl::StatusOr<Tensor> TrialBench::Normal(DType dtype, int64_t rows,
                                          int64_t cols) {
  constexpr int64_t kPeriod = 100'003;
  ASSIGN_OR_RETURN(const Tensor tensor, Zeros(dtype, rows, cols));
  const int64_t count = std::min(kPeriod, tensor.size());
  std::vector<std::byte> bytes(count * SizeOf(dtype));
  for (int64_t i = 0; i < count; ++i)
    StoreElement(bytes.data(), dtype, i, random_.Normal());
  stream_->Copy(bytes.data(), tensor.data, std::ssize(bytes));
  for (int64_t done = std::ssize(bytes); done < tensor.bytes(); done *= 2)
    stream_->Copy(tensor.data, tensor.data + done,
                  std::min(done, tensor.bytes() - done));
  RETURN_IF_ERROR(stream_->Synchronize());
  return tensor;
}

absl::StatusOr<double> TrialBench::Time(
    const std::function<absl::Status()>& queue_work, int runs) {
  const auto start = device_.CreateTimedEvent();
  const auto end = device_.CreateTimedEvent();
  // The host queues the rest while this one runs, as it would in a step.
  RETURN_IF_ERROR(queue_work());
  stream_->Record(*start);
  for (int i = 0; i < runs; ++i) RETURN_IF_ERROR(queue_work());
  stream_->Record(*end);
  RETURN_IF_ERROR(stream_->Synchronize());
  return end->SecondsSince(*start) / runs;
}

}  // namespace lockstep::cuda
