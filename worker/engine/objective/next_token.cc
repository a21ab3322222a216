#include "worker/engine/objective/next_token.h"

#include "worker/engine/layers/linear.h"
#include "worker/engine/objective/classifier.h"

namespace lockstep {

void ScoreNextTokens(Pass& pass, double* loss_sum) {
  Classifier classifier(pass);
  classifier.Score();
  pass.stream().Run(Sum{.in = classifier.losses(), .total = loss_sum});
}

void BackwardNextTokens(Pass& pass, double* loss_sum, const StepInputs* inputs,
                        const UpdateState* state) {
  Classifier classifier(pass);
  classifier.Backward({.inputs = inputs, .state = state});
  pass.stream().Run(Sum{.in = classifier.losses(), .total = loss_sum});
}

Tensor LogitsOf(Pass& pass, int64_t token) {
  const Tensor logits = pass.arena()[pass.arena().plan().logits].Rows({0, 1});
  Forward(pass.model().head, pass,
          {.a = pass[pass.model().final_normed].Rows({token, token + 1}),
           .out = logits});
  return logits;
}

}  // namespace lockstep
