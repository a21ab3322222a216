#include "worker/engine/objective/classifier.h"

#include "worker/engine/layers/linear.h"

namespace lockstep {

Classifier::Classifier(Pass& pass)
    : pass_(pass),
      input_(pass[pass.model().final_normed]),
      targets_(pass.batch().targets),
      logits_(pass.arena()[pass.arena().plan().logits]) {
  pass.stream().BeginPhase("classifier");
  if (const auto& trained = pass.batch().trained) {
    targets_ = trained->targets;
    const Tensor gathered = pass[pass.model().branch].Rows({0, targets_.cols});
    pass.stream().Run(GatherRows{input_, trained->tokens, gathered});
    input_ = gathered;
  }
  losses_ = pass.arena()[pass.arena().plan().losses].Cols({0, input_.rows});
}

void Classifier::Score() {
  for (int64_t i = 0; i < chunks(); ++i)
    Classify(EvenPart(input_.rows, chunks(), i), {});
  holds_all_logits_ = chunks() == 1;
}

void Classifier::Backward(const CrossEntropy& loss) {
  const ModelDescription& model = pass_.model();
  const std::optional<TrainedRows>& trained = pass_.batch().trained;
  const Tensor d_input = pass_[trained ? model.d_branch : model.d_normed];
  for (int64_t i = 0; i < chunks(); ++i) {
    const Range chunk = EvenPart(input_.rows, chunks(), i);
    const Tensor d_logits = Classify(chunk, loss);
    BackwardWeights(model.head, pass_, input_.Rows(chunk), d_logits);
    if (i + 1 == chunks()) FinishWeights(model.head, pass_);
    BackwardInput(model.head, pass_,
                  {.a = d_logits, .out = d_input.Rows(chunk)});
  }
  if (trained)
    pass_.stream().Run(
        GatherRows{d_input, trained->rows, pass_[model.d_normed]});
}

Tensor Classifier::Classify(Range chunk, CrossEntropy loss) {
  loss.logits = logits_.Rows({0, chunk.size()});
  loss.vocab_size = pass_.shape().vocab_size();
  loss.targets = targets_.Cols(chunk);
  loss.losses = losses_.Cols(chunk);
  if (loss.weights.present()) loss.weights = loss.weights.Cols(chunk);
  if (!holds_all_logits_)
    Forward(pass_.model().head, pass_,
            {.a = input_.Rows(chunk), .out = loss.logits});
  pass_.stream().Run(loss);
  return loss.logits;
}

}  // namespace lockstep
