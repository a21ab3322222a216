#include "kernels/op_check.h"

#include <array>
#include <string_view>

#include "kernels/op_rules/rules.h"

namespace lockstep {

std::string_view NameOf(const Op& op) {
  constexpr auto kNames =
      std::to_array<std::string_view>({"Zero",
                                       "Convert",
                                       "GatherRows",
                                       "MatMul",
                                       "QuantizeFp8",
                                       "AddRows",
                                       "DequantizeNf4",
                                       "EmbeddingForward",
                                       "EmbeddingBackward",
                                       "NormForward",
                                       "NormBackward",
                                       "ActivationForward",
                                       "ActivationBackward",
                                       "Rope",
                                       "AttentionForward",
                                       "AttentionBackward",
                                       "DecodeAttention",
                                       "CrossEntropy",
                                       "PreferenceLoss",
                                       "Sum",
                                       "PlanUpdate",
                                       "AdamW",
                                       "UpdateFp8Scalings",
                                       "ApplySinks",
                                       "SinkGradient",
                                       "RouteTokens",
                                       "RouteTokensBackward",
                                       "SortPicks",
                                       "CombineExperts",
                                       "CombineExpertsBackward",
                                       "TallyRouting",
                                       "BalanceLoss",
                                       "GroupedMatMul",
                                       "GroupedWeightGradient",
                                       "GroupedAddRows",
                                       "CopyStack",
                                       "DequantizeStack",
                                       "DistillationLoss",
                                       "LoraProjection",
                                       "LoraWeightGradient",
                                       "LoraInputGradient",
                                       "ConvolutionForward",
                                       "ConvolutionBackward",
                                       "DeltaGatesForward",
                                       "DeltaGatesBackward",
                                       "DeltaRuleForward",
                                       "DeltaRuleBackward",
                                       "GateForward",
                                       "GateBackward",
                                       "ScalePicks",
                                       "ScalePicksBackward"});
  static_assert(kNames.size() == std::variant_size_v<Op>);
  return kNames[op.index()];
}

absl::Status CheckOp(const Op& op) {
  return std::visit([](const auto& typed) { return op_rules::Check(typed); },
                    op);
}

}  // namespace lockstep
