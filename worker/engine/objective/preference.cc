#include "worker/engine/objective/preference.h"

#include "worker/engine/objective/classifier.h"

namespace lockstep {
namespace {

// Returns the slope of the loss in each row's cross-entropy.
Tensor ScorePairs(Pass& pass, Classifier& classifier,
                  const PreferenceTotals& totals) {
  const Arena& arena = pass.arena();
  const Range pairs = pass.batch().pairs;
  const Tensor weights =
      arena[arena.plan().token_weights].Cols({0, classifier.losses().cols});
  classifier.Score();
  pass.stream().Run(Zero{weights});
  if (pairs.size() == 0) return weights;
  const Tensor scores = arena[arena.plan().pair_scores];
  pass.stream().Run(PreferenceLoss{
      .token_losses = classifier.losses(),
      .bounds = arena[arena.plan().pair_bounds].Rows(pairs),
      .reference_gaps = arena[arena.plan().reference_gaps].Cols(pairs),
      .beta = pass.work().dpo_beta.value_or(0),
      .scores = scores.Cols(pairs),
      .token_weights = weights});
  // One by one, so that no number of pairs calls for a kernel that is not yet
  // loaded.
  for (int64_t pair = pairs.begin; pair < pairs.end; ++pair) {
    for (const auto& [score, total] :
         {std::pair{PreferenceLoss::kLoss, totals.losses},
          {PreferenceLoss::kMargin, totals.margins},
          {PreferenceLoss::kIsWin, totals.wins}})
      pass.stream().Run(
          Sum{.in = scores.Rows({score, score + 1}).Cols({pair, pair + 1}),
              .total = total});
  }
  return weights;
}

}  // namespace

void ScorePreferences(Pass& pass, const PreferenceTotals& totals) {
  Classifier classifier(pass);
  ScorePairs(pass, classifier, totals);
}

void BackwardPreferences(Pass& pass, const PreferenceTotals& totals,
                         const StepInputs* inputs, const UpdateState* state) {
  Classifier classifier(pass);
  const Tensor weights = ScorePairs(pass, classifier, totals);
  classifier.Backward({.inputs = inputs, .state = state, .weights = weights});
}

}  // namespace lockstep
