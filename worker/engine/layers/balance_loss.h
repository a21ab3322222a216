// The routers' load-balancing loss, which pools all layers of experts within
// each document. These do nothing unless the model has experts, and trains.
#pragma once

#include "worker/engine/layer_context.h"

namespace lockstep {

// Before a forward pass, and then for each layer of experts.
void ClearTally(LayerContext& context);
void AddToTally(const RouteTokens& routing, int layer, LayerContext& context);

// Before a backward pass. It adds the documents' losses to the plan's
// `balance_loss`. The gradient is that of their mean over the plan's
// `documents`.
void BackwardBalanceLoss(LayerContext& context);

// For each layer's probabilities. Absent if the job gives the loss no weight.
Tensor BalanceLossGradient(const LayerContext& context);

}  // namespace lockstep
