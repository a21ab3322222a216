// The reference back end's ops. kernels/ops.h says what each one means.
#pragma once

#include <cmath>

#include "kernels/ops.h"

namespace lockstep::reference {

inline double Get(const Tensor& t, int64_t row, int64_t col) {
  return LoadElement(t.data, t.dtype, row * t.stride + col);
}

inline double GetOrZero(const Tensor& t, int64_t row, int64_t col) {
  return t.present() ? Get(t, row, col) : 0;
}

inline int64_t Index(const Tensor& t, int64_t i) { return t.As<int32_t>()[i]; }

// These two do nothing to an absent tensor.
inline void Set(const Tensor& t, int64_t row, int64_t col, double value) {
  if (t.present()) StoreElement(t.data, t.dtype, row * t.stride + col, value);
}
inline void Add(const Tensor& t, int64_t row, int64_t col, double value) {
  Set(t, row, col, GetOrZero(t, row, col) + value);
}

// A logit under CrossEntropy's cap, and that function's slope.
inline double Capped(double logit, double cap) {
  return cap > 0 ? cap * std::tanh(logit / cap) : logit;
}
inline double SlopeOfCap(double logit, double cap) {
  return cap > 0 ? std::pow(std::cosh(logit / cap), -2) : 1;
}

template <typename Function>
void ForEachElement(const Tensor& t, const Function& function) {
  for (int64_t row = 0; row < t.rows; ++row) {
    for (int64_t col = 0; col < t.cols; ++col) function(row, col);
  }
}

void Run(const Zero& op);
void Run(const Convert& op);
void Run(const GatherRows& op);
void Run(const MatMul& op);
void Run(const QuantizeFp8& op);
void Run(const UpdateFp8Scalings& op);
void Run(const AddRows& op);
void Run(const DequantizeNf4& op);
void Run(const EmbeddingForward& op);
void Run(const EmbeddingBackward& op);
void Run(const NormForward& op);
void Run(const NormBackward& op);
void Run(const ActivationForward& op);
void Run(const ActivationBackward& op);
void Run(const Rope& op);
void Run(const AttentionForward& op);
void Run(const AttentionBackward& op);
void Run(const DecodeAttention& op);
void Run(const CrossEntropy& op);
void Run(const PreferenceLoss& op);
void Run(const Sum& op);
void Run(const PlanUpdate& op);
void Run(const AdamW& op);
void Run(const ApplySinks& op);
void Run(const SinkGradient& op);
void Run(const RouteTokens& op);
void Run(const RouteTokensBackward& op);
void Run(const ScalePicks& op);
void Run(const ScalePicksBackward& op);
void Run(const SortPicks& op);
void Run(const CombineExperts& op);
void Run(const CombineExpertsBackward& op);
void Run(const TallyRouting& op);
void Run(const BalanceLoss& op);
void Run(const GroupedMatMul& op);
void Run(const GroupedWeightGradient& op);
void Run(const GroupedAddRows& op);
void Run(const CopyStack& op);
void Run(const DequantizeStack& op);
void Run(const DistillationLoss& op);
void Run(const LoraProjection& op);
void Run(const LoraWeightGradient& op);
void Run(const LoraInputGradient& op);
void Run(const ConvolutionForward& op);
void Run(const ConvolutionBackward& op);
void Run(const DeltaGatesForward& op);
void Run(const DeltaGatesBackward& op);
void Run(const DeltaRuleForward& op);
void Run(const DeltaRuleBackward& op);
void Run(const GateForward& op);
void Run(const GateBackward& op);

}  // namespace lockstep::reference
