#pragma once

#include "worker/engine/layers/pass.h"

namespace lockstep {

// From the layer's `input` buffer to `out`, plus `addend` if there is one.
void Forward(const AttentionLayer& layer, Pass& pass, const Tensor& out,
             const Tensor& addend);
// From the same buffer and attention's kept result, what the linear layers'
// gradients need of them.
void RemakeInputs(const AttentionLayer& layer, Pass& pass);
void Backward(const AttentionLayer& layer, Pass& pass, const Tensor& d_out,
              const Tensor& d_input);

}  // namespace lockstep
