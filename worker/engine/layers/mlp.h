#pragma once

#include "worker/engine/layers/pass.h"

namespace lockstep {

// From the layer's `input` buffer to `out`, plus `addend` if there is one.
void Forward(const MlpLayer& layer, Pass& pass, const Tensor& out,
             const Tensor& addend);
// From the same buffer, what backward needs and the job does not keep.
void Remake(const MlpLayer& layer, Pass& pass);
void Backward(const MlpLayer& layer, Pass& pass, const Tensor& d_out,
              const Tensor& d_input);

}  // namespace lockstep
