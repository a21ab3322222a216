#pragma once

#include "worker/engine/layer_context.h"

namespace lockstep {

// Fills the layer's `inputs`, from the tokens and their scaled embeddings.
void Forward(const PerLayerEmbedding& layer, LayerContext& context,
             const Tensor& embedded);
// Once backward has been through all blocks. It adds to `d_embedded`, if that
// is present.
void Backward(const PerLayerEmbedding& layer, LayerContext& context,
              const Tensor& d_embedded);

// As transformer.h says of every kind of layer.
void Forward(const PerLayerInputLayer& layer, LayerContext& context,
             const Tensor& out, const Tensor& addend);
void RecomputeActivations(const PerLayerInputLayer& layer,
                          LayerContext& context);
void Backward(const PerLayerInputLayer& layer, LayerContext& context,
              const Tensor& d_out, const Tensor& d_input);

}  // namespace lockstep
