#pragma once

#include <cublasLt.h>

#include <memory>
#include <vector>

#include "base/status.h"
#include "kernels/cuda/cuda_ops.h"

namespace lockstep::cuda {

template <typename Handle>
using BlasOwned =
    std::unique_ptr<std::remove_pointer_t<Handle>, cublasStatus_t (*)(Handle)>;

absl::StatusOr<BlasOwned<cublasLtHandle_t>> OpenCublas();

// One kind of matmul as cuBLASLt describes it, and the algorithms that it
// finds for that, best guess first. Ownership: borrows the handle.
class CublasPlan {
 public:
  static absl::StatusOr<CublasPlan> Create(cublasLtHandle_t handle,
                                           const MatMul& op, const Queue& queue,
                                           bool tf32);

  // 0 if cuBLASLt has no kernel for it.
  int algorithms() const { return static_cast<int>(algorithms_.size()); }

  // `op` may differ from the plan's only in its addresses, scale and
  // `accumulate`.
  absl::Status Run(const MatMul& op, int algorithm, const Queue& queue) const;

 private:
  using Layout = BlasOwned<cublasLtMatrixLayout_t>;

  CublasPlan(cublasLtHandle_t handle, BlasOwned<cublasLtMatmulDesc_t> matmul,
             std::vector<Layout> layouts)
      : handle_(handle),
        matmul_(std::move(matmul)),
        layouts_(std::move(layouts)) {}

  absl::Status SetAddresses(const MatMul& op, const Queue& queue) const;
  absl::Status AskForAlgorithms(const MatMul& op);

  cublasLtHandle_t handle_;
  BlasOwned<cublasLtMatmulDesc_t> matmul_;
  std::vector<Layout> layouts_;  // Its A, B, C and D.
  std::vector<cublasLtMatmulAlgo_t> algorithms_;
};

}  // namespace lockstep::cuda
