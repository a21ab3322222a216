// Our own kernels. Each function queues its op, which has passed CheckOp.
#pragma once

#include <cuda_runtime_api.h>

#include "kernels/ops.h"

namespace lockstep::cuda {

// A row of a norm is kept in one block's registers.
inline constexpr int64_t kMaxNormWidth = 8192;
// Attention's tiles of it fit the least shared memory of any GPU that we
// support.
inline constexpr int64_t kMaxHeadSize = 512;

// What cuBLASLt wants on Hopper, and more than any kernel's partial sums.
inline constexpr int64_t kScratchBytes = int64_t{32} << 20;

// Where an op runs.
struct Queue {
  cudaStream_t stream = nullptr;
  // kScratchBytes that any op on this stream may overwrite.
  std::byte* scratch = nullptr;
  int multiprocessors = 0;
  int max_shared_bytes = 0;  // For one block.
  // Of `multiprocessors`, how many to leave for collectives.
  int reserved_multiprocessors = 0;
};

cudaError_t Run(const Zero& op, const Queue& queue);
cudaError_t Run(const Convert& op, const Queue& queue);
cudaError_t Run(const GatherRows& op, const Queue& queue);
// These two need sm_89.
cudaError_t Run(const QuantizeFp8& op, const Queue& queue);
cudaError_t Run(const UpdateFp8Scalings& op, const Queue& queue);
cudaError_t Run(const AddRows& op, const Queue& queue);
cudaError_t Run(const DequantizeNf4& op, const Queue& queue);
cudaError_t Run(const EmbeddingForward& op, const Queue& queue);
cudaError_t Run(const EmbeddingBackward& op, const Queue& queue);
cudaError_t Run(const NormForward& op, const Queue& queue);
cudaError_t Run(const NormBackward& op, const Queue& queue);
cudaError_t Run(const ActivationForward& op, const Queue& queue);
cudaError_t Run(const ActivationBackward& op, const Queue& queue);
cudaError_t Run(const Rope& op, const Queue& queue);
cudaError_t Run(const DecodeAttention& op, const Queue& queue);
cudaError_t Run(const CrossEntropy& op, const Queue& queue);
cudaError_t Run(const PreferenceLoss& op, const Queue& queue);
cudaError_t Run(const Sum& op, const Queue& queue);
cudaError_t Run(const PlanUpdate& op, const Queue& queue);
cudaError_t Run(const AdamW& op, const Queue& queue);
cudaError_t Run(const ApplySinks& op, const Queue& queue);
cudaError_t Run(const SinkGradient& op, const Queue& queue);
cudaError_t Run(const RouteTokens& op, const Queue& queue);
cudaError_t Run(const RouteTokensBackward& op, const Queue& queue);
cudaError_t Run(const ScalePicks& op, const Queue& queue);
cudaError_t Run(const ScalePicksBackward& op, const Queue& queue);
cudaError_t Run(const SortPicks& op, const Queue& queue);
cudaError_t Run(const CombineExperts& op, const Queue& queue);
cudaError_t Run(const CombineExpertsBackward& op, const Queue& queue);
cudaError_t Run(const TallyRouting& op, const Queue& queue);
cudaError_t Run(const BalanceLoss& op, const Queue& queue);
cudaError_t Run(const GroupedMatMul& op, const Queue& queue);
cudaError_t Run(const GroupedWeightGradient& op, const Queue& queue);
cudaError_t Run(const GroupedAddRows& op, const Queue& queue);
cudaError_t Run(const CopyStack& op, const Queue& queue);
cudaError_t Run(const DequantizeStack& op, const Queue& queue);
cudaError_t Run(const DistillationLoss& op, const Queue& queue);
cudaError_t Run(const LoraProjection& op, const Queue& queue);
cudaError_t Run(const LoraWeightGradient& op, const Queue& queue);
cudaError_t Run(const LoraInputGradient& op, const Queue& queue);
cudaError_t Run(const ConvolutionForward& op, const Queue& queue);
cudaError_t Run(const ConvolutionBackward& op, const Queue& queue);
cudaError_t Run(const DeltaGatesForward& op, const Queue& queue);
cudaError_t Run(const DeltaGatesBackward& op, const Queue& queue);
cudaError_t Run(const DeltaRuleForward& op, const Queue& queue);
cudaError_t Run(const DeltaRuleBackward& op, const Queue& queue);
cudaError_t Run(const GateForward& op, const Queue& queue);
cudaError_t Run(const GateBackward& op, const Queue& queue);

}  // namespace lockstep::cuda
