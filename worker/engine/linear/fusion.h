// What the ops next to a linear layer may do for it, or it for them. Each
// answer is no, or absent, if the job fuses no ops.
#pragma once

#include "worker/engine/layer_context.h"

namespace lockstep {

// Whether the layer's matmul can have `op`'s epilogue.
bool TakesEpilogue(const LinearLayer& layer, const LayerContext& context,
                   const MatMul& op);

// Where an op that makes x or dy can write it in FP8 too. The layer's next
// PrepareInput or PrepareGradient then converts nothing.
Fp8Output FuseConversion(const LinearLayer& layer, LayerContext& context,
                         Fp8Operand operand);

// The same place, if the layer reads x and dy only in FP8. An op that writes
// one there stands in for PrepareInput or PrepareGradient.
Fp8Output OnlyInFp8(const LinearLayer& layer, const LayerContext& context,
                    Fp8Operand operand);

}  // namespace lockstep
