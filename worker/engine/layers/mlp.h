#pragma once

#include "worker/engine/layers/pass.h"

namespace lockstep {

// From the layer's `input` buffer to `out`. With no `out`, it makes only what
// backward needs.
void Forward(const MlpLayer& layer, Pass& pass, const Tensor& out);
void Backward(const MlpLayer& layer, Pass& pass, const Tensor& d_out,
              const Tensor& d_input);

}  // namespace lockstep
