#pragma once

#include "worker/engine/layer_context.h"
#include "worker/engine/layers/delta_core.h"

namespace lockstep {

// ForwardCore and BackwardCore, for workers that split sequences. `own` has two
// convolutions, of queries and keys and of values. It needs none of the rule's
// inputs, and `gradients` none of their room.
void ForwardSplitCore(const GatedDeltaSpec& spec, const DeltaCore& own,
                      LayerContext& context);
void BackwardSplitCore(const GatedDeltaSpec& spec, const DeltaCore& own,
                       const DeltaCoreGradients& gradients,
                       LayerContext& context);

}  // namespace lockstep
