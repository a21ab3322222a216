// The CPU back end's ops. kernels/ops.h says what each one means.
#pragma once

#include "kernels/cpu/context.h"
#include "kernels/ops.h"

namespace lockstep::cpu {

void Run(const Zero& op, Context& context);
void Run(const Convert& op, Context& context);
void Run(const GatherRows& op, Context& context);
void Run(const MatMul& op, Context& context);
void Run(const QuantizeFp8& op, Context& context);
void Run(const UpdateFp8Scalings& op, Context& context);
void Run(const AddRows& op, Context& context);
void Run(const DequantizeNf4& op, Context& context);
void Run(const EmbeddingForward& op, Context& context);
void Run(const EmbeddingBackward& op, Context& context);
void Run(const NormForward& op, Context& context);
void Run(const NormBackward& op, Context& context);
void Run(const ActivationForward& op, Context& context);
void Run(const ActivationBackward& op, Context& context);
void Run(const Rope& op, Context& context);
void Run(const AttentionForward& op, Context& context);
void Run(const AttentionBackward& op, Context& context);
void Run(const DecodeAttention& op, Context& context);
void Run(const CrossEntropy& op, Context& context);
void Run(const PreferenceLoss& op, Context& context);
void Run(const Sum& op, Context& context);
void Run(const PlanUpdate& op, Context& context);
void Run(const AdamW& op, Context& context);
void Run(const ApplySinks& op, Context& context);
void Run(const SinkGradient& op, Context& context);
void Run(const RouteTokens& op, Context& context);
void Run(const RouteTokensBackward& op, Context& context);
void Run(const ScalePicks& op, Context& context);
void Run(const ScalePicksBackward& op, Context& context);
void Run(const SortPicks& op, Context& context);
void Run(const CombineExperts& op, Context& context);
void Run(const CombineExpertsBackward& op, Context& context);
void Run(const TallyRouting& op, Context& context);
void Run(const BalanceLoss& op, Context& context);
void Run(const GroupedMatMul& op, Context& context);
void Run(const GroupedWeightGradient& op, Context& context);
void Run(const GroupedAddRows& op, Context& context);
void Run(const CopyStack& op, Context& context);
void Run(const DequantizeStack& op, Context& context);
void Run(const DistillationLoss& op, Context& context);
void Run(const LoraProjection& op, Context& context);
void Run(const LoraWeightGradient& op, Context& context);
void Run(const LoraInputGradient& op, Context& context);
void Run(const ConvolutionForward& op, Context& context);
void Run(const ConvolutionBackward& op, Context& context);
void Run(const DeltaGatesForward& op, Context& context);
void Run(const DeltaGatesBackward& op, Context& context);
void Run(const DeltaRuleForward& op, Context& context);
void Run(const DeltaRuleBackward& op, Context& context);
void Run(const GateForward& op, Context& context);
void Run(const GateBackward& op, Context& context);

// The same matmul, on copies of its FP8 operands in BF16, which holds them
// exactly. They lie in the context's shared buffer.
MatMul WidenFp8(const MatMul& op, Context& context);

// Parts that other ops are built from. They run on the calling thread.

// out = in + addend, converted. `addend` is optional, and may be one row for
// all. `out` may be either of them.
void ConvertOnThisThread(const Tensor& in, const Tensor& addend,
                         const Tensor& out);

void ScaleOnThisThread(const Tensor& values, float factor);

void ZeroOnThisThread(const Tensor& out);

// The gates are the first columns of `in` and the ups its last, and any between
// them are left alone.
void RunOnThisThread(const ActivationForward& op);
void RunOnThisThread(const ActivationBackward& op);

inline Range RowsOfGroup(const Tensor& ends, int64_t expert) {
  const int32_t* end = ends.As<int32_t>() + expert;
  return {expert == 0 ? 0 : end[-1], *end};
}

}  // namespace lockstep::cpu
