#pragma once

#include "worker/engine/layer_context.h"

namespace lockstep {

// As transformer.h says of every kind of layer.
void Forward(const MlpAndExpertsLayer& layer, LayerContext& context,
             const Tensor& out, const Tensor& addend);
void RecomputeActivations(const MlpAndExpertsLayer& layer,
                          LayerContext& context);
void Backward(const MlpAndExpertsLayer& layer, LayerContext& context,
              const Tensor& d_out, const Tensor& d_input);

}  // namespace lockstep
