#pragma once

#include "worker/engine/layer_context.h"

namespace lockstep {

// As transformer.h says of every kind of layer.
void Forward(const ExpertsLayer& layer, LayerContext& context,
             const Tensor& out, const Tensor& addend);
void RecomputeActivations(const ExpertsLayer& layer, LayerContext& context);
void Backward(const ExpertsLayer& layer, LayerContext& context,
              const Tensor& d_out, const Tensor& d_input);

// The end of Forward, from the experts' `outputs`.
void CombineOutputs(const ExpertsLayer& layer, LayerContext& context,
                    const Tensor& out, const Tensor& addend);

}  // namespace lockstep
