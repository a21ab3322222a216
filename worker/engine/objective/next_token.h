#pragma once

#include "worker/engine/objective/objective.h"

namespace lockstep {

// The cross-entropy of each target.
class NextTokenObjective final : public Objective {
 public:
  void Score(LayerContext& context, StepTotals* totals) const override;
  void Backward(LayerContext& context, StepTotals* totals,
                const StepInputs* inputs,
                const UpdateState* state) const override;
};

// One token's logits, [1, padded V], valid until the context is next used.
Tensor LogitsOf(LayerContext& context, int64_t token);

}  // namespace lockstep
