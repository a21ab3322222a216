#include "worker/engine/objective/next_token.h"

#include "worker/engine/linear/linear.h"
#include "worker/engine/objective/classifier.h"

namespace lockstep {

void NextTokenObjective::Score(LayerContext& context,
                               StepTotals* totals) const {
  Classifier classifier(context);
  classifier.Score();
  context.stream().Run(
      Sum{.in = classifier.losses(), .total = &totals->loss_sum});
}

void NextTokenObjective::Backward(LayerContext& context, StepTotals* totals,
                                  const StepInputs* inputs,
                                  const UpdateState* state) const {
  Classifier classifier(context);
  classifier.Backward({.inputs = inputs, .state = state});
  context.stream().Run(
      Sum{.in = classifier.losses(), .total = &totals->loss_sum});
}

Tensor LogitsOf(LayerContext& context, int64_t token) {
  const Tensor logits =
      context.arena()[context.arena().plan().logits].Rows({0, 1});
  Forward(context.model().head, context,
          {.a = context[context.model().final_normed].Rows({token, token + 1}),
           .out = logits});
  return logits;
}

}  // namespace lockstep
