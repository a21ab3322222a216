#pragma once

#include "worker/engine/layer_context.h"

namespace lockstep {

// They run an op on this worker's tokens as if it had whole sequences. Nothing
// whole is kept, so backward gathers the forward op's operands again.
void Attend(const AttentionForward& op, LayerContext& context);
void Attend(const AttentionBackward& op, LayerContext& context);

}  // namespace lockstep
