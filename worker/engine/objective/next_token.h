// The objective of predicting each next token, after ForwardTransformer.
#pragma once

#include "worker/engine/layers/pass.h"

namespace lockstep {

// Adds the targets' losses to the device's `*loss_sum`.
void ScoreNextTokens(Pass& pass, double* loss_sum);

// Scores, and takes the gradient of sum(losses) * loss_scale / trained_tokens
// as far as BackwardTransformer needs it.
void BackwardNextTokens(Pass& pass, double* loss_sum, const StepInputs* inputs,
                        const UpdateState* state);

// One token's logits, [1, padded V], valid until the pass is next used.
Tensor LogitsOf(Pass& pass, int64_t token);

}  // namespace lockstep
