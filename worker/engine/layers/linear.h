// y = x·Wᵀ + bias, where W may train in whole or in part, be frozen, and have
// adapters.
//
// LoRA adds s·(x·Aᵀ)·Bᵀ. To spare the passes over y and dx that adding it would
// take, it joins the frozen matmul. The weight is [[W, B], [A, 0]], and x and
// dy have spare columns, for u = s·x·Aᵀ and du = s·dy·B:
//
//   y = [x, u]·[W, B]ᵀ      dx = [dy, du]·[W; A]      dB = dyᵀ·u      dA =
//   duᵀ·x
#pragma once

#include "worker/engine/layers/pass.h"

namespace lockstep {

void Forward(const LinearLayer& layer, Pass& pass, const Tensor& x,
             const Tensor& y);
// `x` must still have what Forward left in its spare columns.
void Backward(const LinearLayer& layer, Pass& pass, const Tensor& x,
              const Tensor& dy, const Tensor& dx);

// The steps of those two, for a caller that needs another order. The first two
// fill the spare columns, which the others read.
void ProjectInput(const LinearLayer& layer, Pass& pass, const Tensor& x);
void ProjectGradient(const LinearLayer& layer, Pass& pass, const Tensor& dy);
void BackwardInput(const LinearLayer& layer, Pass& pass, const Tensor& dy,
                   const Tensor& dx);
void BackwardWeights(const LinearLayer& layer, Pass& pass, const Tensor& x,
                     const Tensor& dy);
// This pass adds no more to the weight's gradient.
void FinishWeights(const LinearLayer& layer, Pass& pass);

}  // namespace lockstep
