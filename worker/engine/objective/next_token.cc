#include "worker/engine/objective/next_token.h"

#include "worker/engine/layers/linear.h"

namespace lockstep {
namespace {

// A chunk of rows at a time, so that the logits of the whole batch never exist
// together. `then` gets each chunk of the head's input, and what `loss` has
// left of its logits.
template <typename Then>
void Classify(Pass& pass, CrossEntropy loss, double* loss_sum,
              const Then& then) {
  const Arena& arena = pass.arena();
  const Tensor logits = arena[arena.plan().logits];
  const Tensor losses = arena[arena.plan().losses];
  Tensor input = pass[pass.model().final_normed];
  Tensor targets = pass.batch().targets;
  pass.stream().BeginPhase("classifier");
  if (const auto& trained = pass.batch().trained) {
    targets = trained->targets;
    const Tensor gathered = pass[pass.model().branch].Rows({0, targets.cols});
    pass.stream().Run(GatherRows{input, trained->tokens, gathered});
    input = gathered;
  }
  const int64_t chunks = CeilDiv(input.rows, logits.rows);
  for (int64_t i = 0; i < chunks; ++i) {
    const Range chunk = EvenPart(input.rows, chunks, i);
    loss.logits = logits.Rows({0, chunk.size()});
    loss.vocab_size = pass.shape().vocab_size();
    loss.targets = targets.Cols(chunk);
    loss.losses = losses.Cols(chunk);
    Forward(pass.model().head, pass,
            {.a = input.Rows(chunk), .out = loss.logits});
    pass.stream().Run(loss);
    then(input, chunk, loss.logits);
  }
  pass.stream().Run(Sum{.in = losses.Cols({0, input.rows}), .total = loss_sum});
}

}  // namespace

void ScoreNextTokens(Pass& pass, double* loss_sum) {
  Classify(pass, {}, loss_sum,
           [](const Tensor& /*input*/, Range /*chunk*/,
              const Tensor& /*logits*/) {});
}

void BackwardNextTokens(Pass& pass, double* loss_sum, const StepInputs* inputs,
                        const UpdateState* state) {
  const ModelDescription& model = pass.model();
  const std::optional<TrainedRows>& trained = pass.batch().trained;
  const Tensor d_input = pass[trained ? model.d_branch : model.d_normed];
  Classify(pass, {.inputs = inputs, .state = state}, loss_sum,
           [&](const Tensor& input, Range chunk, const Tensor& d_logits) {
             BackwardWeights(model.head, pass, input.Rows(chunk), d_logits);
             if (chunk.end == input.rows) FinishWeights(model.head, pass);
             BackwardInput(model.head, pass,
                           {.a = d_logits, .out = d_input.Rows(chunk)});
           });
  if (trained)
    pass.stream().Run(GatherRows{d_input, trained->rows, pass[model.d_normed]});
}

Tensor LogitsOf(Pass& pass, int64_t token) {
  const Tensor logits = pass.arena()[pass.arena().plan().logits].Rows({0, 1});
  Forward(pass.model().head, pass,
          {.a = pass[pass.model().final_normed].Rows({token, token + 1}),
           .out = logits});
  return logits;
}

}  // namespace lockstep
