// The one transformer, for every family and device: blocks of branches round a
// residual stream. It ends at the final norm, and an objective does the rest.
//
// Each kind of layer has three functions in layers/, which only queue ops:
//   Forward               from its `input` buffer to `out`, plus any `addend`
//   RecomputeActivations  from that buffer, what Backward reads and the job's
//                         `recompute` does not keep. When that is whole blocks,
//                         Forward serves for all but a block's last layer.
//   Backward              from `d_out` to `d_input` and its parameters'
//                         gradients
//
// In a job that has tiles, a tokenwise branch runs on one after another, and
// backward recomputes each tile just before it needs it.
#pragma once

#include "worker/engine/layer_context.h"

namespace lockstep {

// Fills the tables that are no parameters, and waits until they are there.
absl::Status PrepareTransformer(LayerContext& context);

// Begins the micro-batch, and leaves the result in the model's `final_normed`.
void ForwardTransformer(LayerContext& context, const MicroBatch& batch);

// From the model's `d_normed`, which holds the gradient of that result.
void BackwardTransformer(LayerContext& context);

}  // namespace lockstep
