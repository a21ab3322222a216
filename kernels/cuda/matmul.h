#pragma once

#include <memory>
#include <string>

#include "base/status.h"
#include "kernels/cuda/cuda_ops.h"

namespace lockstep::cuda {

// Matmuls through cuBLASLt, always summed in FP32. Its heuristic offers a few
// algorithms for each kind of matmul, best guess first. That one is used unless
// another was chosen, so that nothing here depends on timing.
class MatMulEngine {
 public:
  static absl::StatusOr<std::unique_ptr<MatMulEngine>> Create();
  virtual ~MatMulEngine() = default;

  // Lets products of FP32 operands round them to TF32 for Tensor Cores.
  virtual void AllowTf32(bool allowed) = 0;

  // Whether an op's epilogue runs inside cuBLASLt, if that has a kernel for it.
  // Such an op's offer 0 is to run them apart. It starts at kAlways.
  enum class Fusion : uint8_t { kNever, kIfChosen, kAlways };
  virtual void FuseEpilogues(Fusion fusion) = 0;

  // Names all that the offers depend on, on one GPU model and library version.
  // Output folders store it.
  virtual std::string KindOf(const MatMul& op, const Queue& queue) const = 0;
  virtual absl::StatusOr<int> CountOffers(const MatMul& op,
                                          const Queue& queue) = 0;
  // Counted from 0. One that is not offered stands for the first.
  virtual void ChooseOffer(const std::string& kind, int offer) = 0;

  virtual absl::Status Run(const MatMul& op, const Queue& queue) = 0;
};

// In bytes, up to the 256 that cuBLASLt assumes unless told otherwise.
inline uint32_t AlignmentOf(const Tensor& tensor) {
  const uintptr_t bits = reinterpret_cast<uintptr_t>(tensor.data) | 256;
  return bits & -bits;
}

}  // namespace lockstep::cuda
