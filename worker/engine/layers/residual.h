// The residual stream: adding a branch to it, and reading it through a norm.
//
// A residual in the compute type is the addend of a layer's last op. One in
// FP32 is added to by the norm that reads it next.
#pragma once

#include "worker/engine/layer_context.h"

namespace lockstep {

// Its value, or two terms whose sum is yet to be written.
struct Residual {
  Tensor value;
  Tensor addend;
  Tensor sum;
};

// Writes that sum, if there is one.
Residual SumResidual(const Residual& residual, LayerContext& context);

// Writes the residual, normed if there is a norm, to `out` as the input of
// `reader`. If that reads it only in FP8, `out` may end undefined.
void ReadResidual(const NormLayer& norm, LayerContext& context,
                  const Residual& residual, const Tensor& out,
                  const LinearLayer& reader);

// Adds the model's `d_normed`, back through that, to the residual's gradient,
// and leaves the sum in `d_branch` for the branch that backward takes `next`,
// which may be null. The first call of a micro-batch replaces the gradient.
void BackwardReadResidual(const NormLayer& norm, LayerContext& context,
                          const Tensor& residual, const Branch* next,
                          bool is_first = false);

struct LayerOutput {
  Tensor out;
  Tensor addend;
};

// Where the layer must write, so that the residual goes on in `to`; and then
// the rest of the way there.
LayerOutput OutputFor(const Branch& branch, const LayerContext& context,
                      BufferId to);
Residual FinishBranch(const Branch& branch, LayerContext& context, BufferId to);

// The gradient of the layer's output.
Tensor BackwardFinishBranch(const Branch& branch, LayerContext& context);

// Once backward has been through all blocks.
Tensor ResidualGradient(const LayerContext& context);

}  // namespace lockstep
