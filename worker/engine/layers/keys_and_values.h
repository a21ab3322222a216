// What Gemma 4 does to an attention layer's keys and values: values that are
// normed, that may come from the keys' projection, and that later layers may
// borrow with the keys. For other layers these functions queue nothing.
#pragma once

#include "worker/engine/layer_context.h"

namespace lockstep {

struct KeysAndValues {
  Tensor k;
  Tensor v;
};

// As attention reads them. `own_keys` are the layer's, normed and rotated.
KeysAndValues KeysAndValuesOf(const AttentionLayer& layer,
                              const LayerContext& context,
                              const Tensor& own_keys);
// Norms the values, and copies both for any borrowers.
void FinishKeysAndValues(const AttentionLayer& layer, LayerContext& context,
                         const Tensor& own_keys);

// Where attention's backward op writes their gradients.
KeysAndValues KeyAndValueGradients(const AttentionLayer& layer,
                                   const LayerContext& context);
// After that op. A borrower hands them back, and a lender adds its borrowers'.
void BackwardSharing(const AttentionLayer& layer, LayerContext& context);
// After the keys' gradient has gone back through their norm.
void BackwardValueNorm(const AttentionLayer& layer, LayerContext& context);

}  // namespace lockstep
