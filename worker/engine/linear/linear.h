// y = x·Wᵀ + bias, where W may train in whole or in part, be frozen or
// quantized, and have adapters. Experts have a W for each group of x's rows.
//
// LoRA adds s·(x·Aᵀ)·Bᵀ. To spare the passes over y and dx that adding it would
// take, it joins the frozen matmul. The weight is [[W, B], [A, 0]], and x and
// dy have more columns, for u = s·x·Aᵀ and du = s·dy·B:
//
//   y = [x, u]·[W, B]ᵀ        dB = dyᵀ·u
//   dx = [dy, du]·[W; A]      dA = duᵀ·x
//
// With dropout, u = s·(mask ∘ x)·Aᵀ / (1 - rate), with a mask for each module.
// The matmuls by A are then the ops of kernels/ops/lora_dropout.h, and A's
// share of dx is a pass of its own.
//
// Under FP8 the matmuls by W, and the gradient of a W that trains in whole,
// read FP8 values. Adapters stay in BF16, and are added by matmuls of their
// own.
#pragma once

#include "worker/engine/layer_context.h"

namespace lockstep {

// `op` has x in `a` and y in `out`, and may have an addend or an epilogue.
void Forward(const LinearLayer& layer, LayerContext& context, const MatMul& op);
// `op` has dy in `a` and dx in `out`. What Forward left of `x` must still be
// there.
void Backward(const LinearLayer& layer, LayerContext& context, const Tensor& x,
              const MatMul& op);

// The steps of those two, for a caller that needs another order. The first two
// fill LoRA's columns and convert to FP8, for the others to read.
void PrepareInput(const LinearLayer& layer, LayerContext& context,
                  const Tensor& x);
void PrepareGradient(const LinearLayer& layer, LayerContext& context,
                     const Tensor& dy);
void ForwardOutput(const LinearLayer& layer, LayerContext& context, MatMul op);
void BackwardInput(const LinearLayer& layer, LayerContext& context, MatMul op);
void BackwardWeights(const LinearLayer& layer, LayerContext& context,
                     const Tensor& x, const Tensor& dy);
// This micro-batch adds no more to the weight's gradient.
void FinishWeights(const LinearLayer& layer, LayerContext& context);
// The part of PrepareInput that fills LoRA's columns.
void ProjectInput(const LinearLayer& layer, LayerContext& context,
                  const Tensor& x);

// Whether the weight's gradient reads x in the compute type.
bool NeedsInputValues(const LinearLayer& layer, const LayerContext& context);

}  // namespace lockstep
