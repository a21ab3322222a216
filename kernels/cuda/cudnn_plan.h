// cuDNN's fused attention, compiled for one shape. Only cudnn_plan.cc includes
// cuDNN's frontend, which is slow to compile.
#pragma once

#include <cudnn.h>

#include <memory>
#include <string>
#include <vector>

#include "base/status.h"
#include "kernels/ops.h"

namespace lockstep::cuda {

// Finds the library and checks its version. It must come before the rest.
absl::Status LoadCudnn();

// A GPU's handle, or for checking plans with no GPU, a description of one in
// cuDNN's JSON.
struct CudnnTarget {
  cudnnHandle_t handle = nullptr;
  std::string description;
  int architecture = 0;  // With the description: 90 for sm_90.
};

using CudnnHandle = std::shared_ptr<cudnnContext>;
absl::StatusOr<CudnnHandle> CreateCudnnHandle();

// A plan sees whole sequences of one document each, and keeps `log_sum_exp` as
// a dense [sequence, head, token]. Its backward is deterministic.
class CudnnPlan {
 public:
  // Only the ops' shapes and strides are used.
  static absl::StatusOr<std::unique_ptr<CudnnPlan>> Forward(
      const AttentionForward& op, const CudnnTarget& target);
  static absl::StatusOr<std::unique_ptr<CudnnPlan>> Backward(
      const AttentionBackward& op, const CudnnTarget& target);
  virtual ~CudnnPlan() = default;

  virtual int64_t workspace_bytes() const = 0;

  // `tensors` are OperandsOf an op like the one that it was made for.
  virtual absl::Status Run(const std::vector<Tensor>& tensors, void* workspace,
                           cudaStream_t stream) = 0;
};

inline std::vector<Tensor> OperandsOf(const AttentionForward& op) {
  return {op.q, op.k, op.v, op.out, op.log_sum_exp};
}

inline std::vector<Tensor> OperandsOf(const AttentionBackward& op) {
  std::vector<Tensor> tensors = OperandsOf(op.forward);
  tensors.insert(tensors.end(), {op.d_out, op.d_q, op.d_k, op.d_v});
  return tensors;
}

}  // namespace lockstep::cuda
