// The one transformer, for every family and device: blocks round a
// residual stream. It ends at the final norm, and an objective does the
// rest.
#pragma once

#include "worker/engine/layers/pass.h"

namespace lockstep {

// Fills the tables that are no parameters, and waits until they are there.
absl::Status PrepareTransformer(Pass& pass);

// Begins the pass, and leaves the result in the model's `final_normed`.
void ForwardTransformer(Pass& pass, const MicroBatch& batch);

// From the model's `d_normed`, which holds the gradient of that result.
void BackwardTransformer(Pass& pass);

}  // namespace lockstep
