// Every operation that a Device runs, as plain data.
//
// N is tokens, C the model's width, V the vocabulary. "Compute" tensors are
// BF16, FP16 or FP32, as the job's precision says, and an op's are all of one
// type. Arithmetic is in FP32. On the reference back end, FP64 may stand in for
// both. `d_x` is the gradient of the loss with respect to `x`. Operands overlap
// only where a comment allows it. No result depends on timing or on the number
// of threads.
#pragma once

#include <variant>

#include "kernels/ops/distillation.h"
#include "kernels/ops/experts.h"
#include "kernels/ops/layers.h"
#include "kernels/ops/linear_attention.h"
#include "kernels/ops/lora_dropout.h"
#include "kernels/ops/losses.h"
#include "kernels/ops/update.h"

namespace lockstep {

using Op = std::variant<
    Zero, Convert, GatherRows, MatMul, QuantizeFp8, AddRows, DequantizeNf4,
    EmbeddingForward, EmbeddingBackward, NormForward, NormBackward,
    ActivationForward, ActivationBackward, Rope, AttentionForward,
    AttentionBackward, DecodeAttention, CrossEntropy, PreferenceLoss, Sum,
    PlanUpdate, AdamW, UpdateFp8Scalings, ApplySinks, SinkGradient, RouteTokens,
    RouteTokensBackward, SortPicks, CombineExperts, CombineExpertsBackward,
    TallyRouting, BalanceLoss, GroupedMatMul, GroupedWeightGradient,
    GroupedAddRows, CopyStack, DequantizeStack, DistillationLoss,
    LoraProjection, LoraWeightGradient, LoraInputGradient, ConvolutionForward,
    ConvolutionBackward, DeltaGatesForward, DeltaGatesBackward,
    DeltaRuleForward, DeltaRuleBackward, GateForward, GateBackward, ScalePicks,
    ScalePicksBackward>;

}  // namespace lockstep
