#pragma once

#include "worker/engine/layer_context.h"

namespace lockstep {

// As transformer.h says of every kind of layer, but Forward adds to `out`.
void Forward(const SharedExpert& shared, LayerContext& context,
             const Tensor& out);
void RecomputeActivations(const SharedExpert& shared, LayerContext& context);
// It overwrites its input's LoRA columns.
void Backward(const SharedExpert& shared, LayerContext& context,
              const Tensor& d_out, const Tensor& d_input);

}  // namespace lockstep
