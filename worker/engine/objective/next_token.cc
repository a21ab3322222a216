#include "worker/engine/objective/next_token.h"

#include "worker/engine/layers/linear.h"

namespace lockstep {
namespace {

// A chunk of tokens at a time, so that the logits of the whole batch never
// exist together. `then` gets each chunk, and what `loss` has left of its
// logits.
template <typename Then>
void Classify(Pass& pass, CrossEntropy loss, double* loss_sum,
              const Then& then) {
  const Arena& arena = pass.arena();
  const Tensor logits = arena[arena.plan().logits];
  const Tensor losses = arena[arena.plan().losses];
  const int64_t tokens = pass.batch().tokens.cols;
  const int64_t chunks = CeilDiv(tokens, logits.rows);
  pass.stream().BeginPhase("classifier");
  for (int64_t i = 0; i < chunks; ++i) {
    const Range chunk = EvenPart(tokens, chunks, i);
    loss.logits = logits.Rows({0, chunk.size()});
    loss.vocab_size = pass.shape().vocab_size();
    loss.targets = pass.batch().targets.Cols(chunk);
    loss.losses = losses.Cols(chunk);
    Forward(pass.model().head, pass,
            pass[pass.model().final_normed].Rows(chunk), loss.logits);
    pass.stream().Run(loss);
    then(chunk, loss.logits);
  }
  pass.stream().Run(Sum{.in = losses.Cols({0, tokens}), .total = loss_sum});
}

}  // namespace

void ScoreNextTokens(Pass& pass, double* loss_sum) {
  Classify(pass, {}, loss_sum,
           [](Range /*chunk*/, const Tensor& /*logits*/) {});
}

void BackwardNextTokens(Pass& pass, double* loss_sum, const StepInputs* inputs,
                        const UpdateState* state) {
  const ModelDescription& model = pass.model();
  Classify(pass, {.inputs = inputs, .state = state}, loss_sum,
           [&](Range chunk, const Tensor& d_logits) {
             BackwardWeights(model.head, pass,
                             pass[model.final_normed].Rows(chunk), d_logits);
             if (chunk.end == pass.batch().tokens.cols)
               FinishWeights(model.head, pass);
             BackwardInput(model.head, pass, d_logits,
                           pass[model.d_normed].Rows(chunk));
           });
}

Tensor LogitsOf(Pass& pass, int64_t token) {
  const Tensor logits = pass.arena()[pass.arena().plan().logits].Rows({0, 1});
  Forward(pass.model().head, pass,
          pass[pass.model().final_normed].Rows({token, token + 1}), logits);
  return logits;
}

}  // namespace lockstep
