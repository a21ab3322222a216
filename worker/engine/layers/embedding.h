#pragma once

#include "worker/engine/layer_context.h"

namespace lockstep {

void Forward(const EmbeddingLayer& layer, LayerContext& context,
             const Tensor& out);
// It may change `d_out`.
void Backward(const EmbeddingLayer& layer, LayerContext& context,
              const Tensor& d_out);

}  // namespace lockstep
