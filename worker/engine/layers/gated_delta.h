#pragma once

#include "worker/engine/layer_context.h"

namespace lockstep {

// As transformer.h says of every kind of layer.
void Forward(const GatedDeltaLayer& layer, LayerContext& context,
             const Tensor& out, const Tensor& addend);
void RecomputeActivations(const GatedDeltaLayer& layer, LayerContext& context);
void Backward(const GatedDeltaLayer& layer, LayerContext& context,
              const Tensor& d_out, const Tensor& d_input);

// Gives the plan its `delta_workspace`, whose size only the ops know.
void AddDeltaWorkspace(const ModelDescription& model, const Workload& work,
                       MemoryPlan& plan);

}  // namespace lockstep
