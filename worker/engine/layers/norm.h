#pragma once

#include "worker/engine/layer_context.h"

namespace lockstep {

// Both fill in the op's kind and the layer's own tensors, and queue it.
void Forward(const NormLayer& layer, LayerContext& context, NormForward op);
void Backward(const NormLayer& layer, LayerContext& context, NormBackward op);

}  // namespace lockstep
