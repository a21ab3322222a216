#pragma once

#include "worker/engine/layer_context.h"

namespace lockstep {

void Forward(const EmbeddingLayer& layer, LayerContext& context,
             const Tensor& out);
// It may change `d_out`.
void Backward(const EmbeddingLayer& layer, LayerContext& context,
              const Tensor& d_out);

// Fills in the op's tokens and the gradient of `table`, or of its rows that
// train, and queues it.
void BackwardLookup(const Parameter& table, LayerContext& context,
                    EmbeddingBackward op);

}  // namespace lockstep
