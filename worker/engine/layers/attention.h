#pragma once

#include "worker/engine/layers/pass.h"

namespace lockstep {

// From the layer's `input` buffer to `out`.
void Forward(const AttentionLayer& layer, Pass& pass, const Tensor& out);
void Backward(const AttentionLayer& layer, Pass& pass, const Tensor& d_out,
              const Tensor& d_input);

}  // namespace lockstep
