#pragma once

#include <memory>

#include "base/status.h"
#include "kernels/cuda/cuda_ops.h"
#include "kernels/device.h"

namespace lockstep::cuda {

// One implementation of attention. Backward must follow a forward of the same
// engine, which may lay out `log_sum_exp` in its own way.
class AttentionEngine {
 public:
  virtual ~AttentionEngine() = default;

  virtual absl::Status Run(const AttentionForward& op, const Queue& queue) = 0;
  virtual absl::Status Run(const AttentionBackward& op, const Queue& queue) = 0;
};

// Our own kernels, which take every op.
std::unique_ptr<AttentionEngine> CreateBuiltinAttention();

// It ignores `positions`, so each sequence must be one document. The error says
// why cuDNN cannot be had. Ownership: borrows the device.
absl::StatusOr<std::unique_ptr<AttentionEngine>> CreateCudnnAttention(
    Device& device);

}  // namespace lockstep::cuda
