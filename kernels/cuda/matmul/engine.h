#pragma once

#include <functional>
#include <memory>
#include <string>

#include "base/status.h"
#include "kernels/cuda/cuda_ops.h"

namespace lockstep::cuda {

// Runs each kind of matmul in one of a few ways, its candidates, which are
// counted from 0. Nothing here depends on timing.
// - A plain matmul's are cuBLASLt's algorithms, best guess first. With a bias,
// the
//   last is to add that in a pass of its own.
// - With an epilogue, the first is to run that apart. The others are cuBLASLt's
//   algorithms that fuse it or, for a gated one, the Hopper matmul.
class MatMulEngine {
 public:
  static absl::StatusOr<std::unique_ptr<MatMulEngine>> Create();
  virtual ~MatMulEngine() = default;

  // With the GPU's model, it decides what the candidates are.
  static std::string CublasVersion();

  // Lets matmuls of FP32 operands round them to TF32 for Tensor Cores.
  virtual void AllowTf32(bool allowed) = 0;
  // Only on sm_90. It starts off.
  virtual void AllowHopper(bool allowed) = 0;
  // Whether a kind with an epilogue and no chosen candidate takes its second.
  // Any other takes its first. It starts on.
  virtual void FuseByDefault(bool fuses) = 0;

  // Names all else that the candidates depend on. Output folders store it.
  virtual std::string KindOf(const MatMul& op, const Queue& queue) const = 0;
  virtual absl::StatusOr<int> CountCandidates(const MatMul& op,
                                              const Queue& queue) = 0;
  virtual void Choose(const std::string& kind, int candidate) = 0;

  // Run calls it first, for the plain matmul within a candidate too. It may use
  // the engine. Null for none.
  using Hook = std::function<absl::Status(const MatMul&, const Queue&)>;
  virtual void BeforeEachRun(Hook hook) = 0;

  virtual absl::Status Run(const MatMul& op, const Queue& queue) = 0;
  virtual absl::Status RunCandidate(const MatMul& op, int candidate,
                                    const Queue& queue) = 0;
};

// As a kind ends: " with SwiGLU", or nothing.
std::string EpilogueInWords(MatMul::Epilogue epilogue, Activation activation);

// In bytes, up to the 256 that cuBLASLt assumes unless told otherwise.
inline uint32_t AlignmentOf(const Tensor& tensor) {
  const uintptr_t bits = reinterpret_cast<uintptr_t>(tensor.data) | 256;
  return bits & -bits;
}

}  // namespace lockstep::cuda
