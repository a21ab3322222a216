#include "worker/engine/objective/classifier.h"

#include <algorithm>

#include "worker/engine/linear/linear.h"

namespace lockstep {

Classifier::Classifier(LayerContext& context, int64_t most_chunk_rows)
    : context_(context),
      input_(context[context.model().final_normed]),
      targets_(context.batch().targets),
      logits_(context.arena()[context.arena().plan().logits]) {
  logits_.rows = std::min(logits_.rows, most_chunk_rows);
  context.stream().BeginPhase("classifier");
  if (const auto& trained = context.batch().trained) {
    targets_ = trained->targets;
    const Tensor gathered =
        context[context.model().branch].Rows({0, targets_.cols});
    context.stream().Run(GatherRows{input_, trained->tokens, gathered});
    input_ = gathered;
  }
  losses_ =
      context.arena()[context.arena().plan().losses].Cols({0, input_.rows});
}

void Classifier::Score(const CrossEntropy& loss) {
  ScoreWith(std::bind_front(&Classifier::Classify, this, loss));
}

void Classifier::Backward(const CrossEntropy& loss) {
  BackwardWith(std::bind_front(&Classifier::Classify, this, loss));
}

void Classifier::ScoreWith(const ChunkLoss& loss) {
  for (int64_t i = 0; i < chunks(); ++i) {
    const Range chunk = EvenPart(input_.rows, chunks(), i);
    loss(chunk, Logits(chunk));
  }
  holds_all_logits_ = chunks() == 1;
}

void Classifier::BackwardWith(const ChunkLoss& loss) {
  const ModelDescription& model = context_.model();
  const std::optional<TrainedRows>& trained = context_.batch().trained;
  const Tensor d_input = context_[trained ? model.d_branch : model.d_normed];
  for (int64_t i = 0; i < chunks(); ++i) {
    const Range chunk = EvenPart(input_.rows, chunks(), i);
    const Tensor d_logits = Logits(chunk);
    loss(chunk, d_logits);
    BackwardWeights(model.head, context_, input_.Rows(chunk), d_logits);
    if (i + 1 == chunks()) FinishWeights(model.head, context_);
    BackwardInput(model.head, context_,
                  {.a = d_logits, .out = d_input.Rows(chunk)});
  }
  if (trained)
    context_.stream().Run(
        GatherRows{d_input, trained->rows, context_[model.d_normed]});
}

Tensor Classifier::Logits(Range chunk) {
  const Tensor logits = logits_.Rows({0, chunk.size()});
  if (!holds_all_logits_)
    Forward(context_.model().head, context_,
            {.a = input_.Rows(chunk), .out = logits});
  return logits;
}

void Classifier::Classify(CrossEntropy loss, Range chunk,
                          const Tensor& logits) {
  loss.logits = logits;
  loss.vocab_size = context_.model().embedding.spec.vocab_size;
  loss.logit_cap = context_.model().architecture.head.logit_cap;
  loss.targets = targets_.Cols(chunk);
  loss.losses = losses_.Cols(chunk);
  if (loss.weights.present()) loss.weights = loss.weights.Cols(chunk);
  if (loss.policy.present()) loss.policy = loss.policy.Cols(chunk);
  context_.stream().Run(loss);
}

}  // namespace lockstep
