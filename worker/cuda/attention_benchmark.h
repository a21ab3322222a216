#pragma once

#include <memory>
#include <vector>

#include "kernels/cuda/attention/engines_by_kind.h"
#include "kernels/cuda/attention/trial.h"
#include "lockstep/v1/job_spec.pb.h"

namespace lockstep {

// Tries attention engines on each op that layers of one kind have in a job's
// step, as a dry run finds them. Ownership: borrows the job and the device.
class AttentionBenchmark {
 public:
  // `packed_positions` is empty if each sequence is one document.
  // Errors: RESOURCE_EXHAUSTED if the GPU has no room for the trial.
  static absl::StatusOr<AttentionBenchmark> Create(
      const v1::ResolvedJob& job, cuda::AttentionKind kind,
      cuda::CudaDevice& device, std::vector<int32_t> packed_positions);

  // Returns the engine if it agrees with the built-in one.
  // Errors: DATA_LOSS if it is wrong. After a fault, the device has failed too.
  absl::StatusOr<std::unique_ptr<cuda::AttentionEngine>> CreateChecked(
      const cuda::AttentionCandidate& candidate);

  // Against the reference, which also shows a fault at a single key, or in a
  // block's later pieces. Errors: the same.
  absl::Status SelfTest(const cuda::AttentionCandidate& candidate,
                        int64_t head_size);

  // A micro-batch's forward and backward passes, over those layers.
  absl::StatusOr<double> Seconds(cuda::AttentionEngine& engine);

  // Far longer than any sound engine keeps the host waiting.
  double timeout_seconds() const { return timeout_seconds_; }

 private:
  struct Shape {
    // The layers that its time stands for. A teacher's only go forward.
    int64_t layers = 0;
    int64_t teacher_layers = 0;
    std::unique_ptr<cuda::AttentionTrial> trial;
  };

  AttentionBenchmark(const v1::ResolvedJob& job, cuda::CudaDevice& device)
      : job_(job), device_(device) {}

  const v1::ResolvedJob& job_;
  cuda::CudaDevice& device_;
  cuda::AttentionNeeds needs_;
  std::vector<Shape> shapes_;
  double timeout_seconds_ = 0;
};

}  // namespace lockstep
