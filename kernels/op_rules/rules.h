// What each op asks of its operands, for CheckOp. The files are split as those
// in kernels/ops are.
#pragma once

#include <algorithm>
#include <initializer_list>
#include <string_view>

#include "base/status.h"
#include "kernels/ops.h"

namespace lockstep::op_rules {

absl::Status Check(const Zero& op);
absl::Status Check(const Convert& op);
absl::Status Check(const GatherRows& op);
absl::Status Check(const MatMul& op);
absl::Status Check(const QuantizeFp8& op);
absl::Status Check(const AddRows& op);
absl::Status Check(const DequantizeNf4& op);
absl::Status Check(const EmbeddingForward& op);
absl::Status Check(const EmbeddingBackward& op);
absl::Status Check(const NormForward& op);
absl::Status Check(const NormBackward& op);
absl::Status Check(const ActivationForward& op);
absl::Status Check(const ActivationBackward& op);
absl::Status Check(const Rope& op);
absl::Status Check(const AttentionForward& op);
absl::Status Check(const AttentionBackward& op);
absl::Status Check(const DecodeAttention& op);
absl::Status Check(const CrossEntropy& op);
absl::Status Check(const PreferenceLoss& op);
absl::Status Check(const Sum& op);
absl::Status Check(const PlanUpdate& op);
absl::Status Check(const AdamW& op);
absl::Status Check(const UpdateFp8Scalings& op);
absl::Status Check(const ApplySinks& op);
absl::Status Check(const SinkGradient& op);
absl::Status Check(const RouteTokens& op);
absl::Status Check(const RouteTokensBackward& op);
absl::Status Check(const ScalePicks& op);
absl::Status Check(const ScalePicksBackward& op);
absl::Status Check(const SortPicks& op);
absl::Status Check(const CombineExperts& op);
absl::Status Check(const CombineExpertsBackward& op);
absl::Status Check(const TallyRouting& op);
absl::Status Check(const BalanceLoss& op);
absl::Status Check(const GroupedMatMul& op);
absl::Status Check(const GroupedWeightGradient& op);
absl::Status Check(const GroupedAddRows& op);
absl::Status Check(const CopyStack& op);
absl::Status Check(const DequantizeStack& op);
absl::Status Check(const DistillationLoss& op);
absl::Status Check(const LoraProjection& op);
absl::Status Check(const LoraWeightGradient& op);
absl::Status Check(const LoraInputGradient& op);
absl::Status Check(const ConvolutionForward& op);
absl::Status Check(const ConvolutionBackward& op);
absl::Status Check(const DeltaGatesForward& op);
absl::Status Check(const DeltaGatesBackward& op);
absl::Status Check(const DeltaRuleForward& op);
absl::Status Check(const DeltaRuleBackward& op);
absl::Status Check(const GateForward& op);
absl::Status Check(const GateBackward& op);

struct Rule {
  bool holds;
  std::string_view text;
};

#define RULE(condition) (Rule{condition, #condition})

inline absl::Status Require(std::string_view op,
                            std::initializer_list<Rule> rules) {
  for (const Rule& rule : rules) {
    if (!rule.holds) {
      return Error(absl::StatusCode::kInternal, "{} needs {}", op, rule.text);
    }
  }
  return absl::OkStatus();
}

inline bool Is(const Tensor& t, int64_t rows, int64_t cols) {
  return t.present() && t.rows == rows && t.cols == cols;
}
inline bool Like(const Tensor& t, const Tensor& other) {
  return Is(t, other.rows, other.cols);
}
inline bool AbsentOrLike(const Tensor& t, const Tensor& other) {
  return !t.present() || Like(t, other);
}
// The rules on types hold for an operand that is absent.
inline bool IsFp32(const Tensor& t) {
  return !t.present() || t.dtype == DType::kF32 || t.dtype == DType::kF64;
}
inline bool IsFloat(const Tensor& t) {
  return IsFp32(t) || t.dtype == DType::kBF16 || t.dtype == DType::kF16;
}
inline bool HaveTypeOf(const Tensor& model,
                       std::initializer_list<Tensor> tensors) {
  return IsFloat(model) && std::ranges::all_of(tensors, [&](const Tensor& t) {
           return !t.present() || t.dtype == model.dtype;
         });
}
inline bool IsFp32OrTypeOf(const Tensor& t, const Tensor& model) {
  return IsFp32(t) || t.dtype == model.dtype;
}
inline bool IsIndex(const Tensor& t, int64_t count) {
  return Is(t, 1, count) && t.dtype == DType::kI32;
}
inline bool Divides(int64_t divisor, int64_t value) {
  return divisor > 0 && value % divisor == 0;
}

}  // namespace lockstep::op_rules
