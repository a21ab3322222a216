// Direct preference optimization, after ForwardTransformer.
#pragma once

#include "worker/engine/layers/pass.h"

namespace lockstep {

// On the device. Each pair's score is added to them.
struct PreferenceTotals {
  double* losses;
  double* margins;
  double* wins;
};

// Leaves each pair's scores in the plan's `pair_scores` too.
void ScorePreferences(Pass& pass, const PreferenceTotals& totals);

// Scores, and takes the gradient of sum(losses) * loss_scale / pairs as far as
// BackwardTransformer needs it.
void BackwardPreferences(Pass& pass, const PreferenceTotals& totals,
                         const StepInputs* inputs, const UpdateState* state);

}  // namespace lockstep
