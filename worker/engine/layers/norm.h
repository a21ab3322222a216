#pragma once

#include "worker/engine/layers/pass.h"

namespace lockstep {

// Both fill in the op's kind and the layer's own tensors, and queue it.
void Forward(const NormLayer& layer, Pass& pass, NormForward op);
void Backward(const NormLayer& layer, Pass& pass, NormBackward op);

}  // namespace lockstep
