#pragma once

#include <memory>

#include "base/status.h"
#include "kernels/cuda/cuda_ops.h"

namespace lockstep::cuda {

// Matrix products through cuBLASLt, always summed in FP32. The algorithm for a
// shape is chosen at its first use, and by cuBLASLt's heuristic rather than by
// timing, so that every rank and attempt chooses alike.
class MatMulEngine {
 public:
  static absl::StatusOr<std::unique_ptr<MatMulEngine>> Create();
  virtual ~MatMulEngine() = default;

  // Lets products of FP32 operands round them to TF32 for Tensor Cores.
  virtual void AllowTf32(bool allowed) = 0;

  virtual absl::Status Run(const MatMul& op, const Queue& queue) = 0;
};

}  // namespace lockstep::cuda
