#include <algorithm>
#include <numeric>

#include "kernels/cpu/cpu_ops.h"
#include "kernels/loss_terms.h"

namespace lockstep::cpu {

// Too little work to share among threads.
void Run(const PreferenceLoss& op, Context& /*context*/) {
  const auto* losses = op.token_losses.As<float>();
  auto* weights = op.token_weights.As<float>();
  for (int64_t pair = 0; pair < op.bounds.rows; ++pair) {
    const int32_t* bounds = op.bounds.As<int32_t>(pair);
    const float* inputs = op.inputs.As<float>(pair);
    const double chosen =
        std::accumulate(losses + bounds[0], losses + bounds[1], 0.0);
    const double rejected =
        std::accumulate(losses + bounds[1], losses + bounds[2], 0.0);
    const auto gap = static_cast<float>(rejected - chosen);
    const PairTerm term = PairTermOf(
        op.formula, {.chosen = static_cast<float>(chosen),
                     .rejected = static_cast<float>(rejected),
                     .gap = gap,
                     .chosen_tokens = inputs[PreferenceLoss::kChosenTokens],
                     .rejected_tokens = inputs[PreferenceLoss::kRejectedTokens],
                     .reference_gap = inputs[PreferenceLoss::kReferenceGap],
                     .sft_weight = inputs[PreferenceLoss::kSftWeight]});
    op.scores.As<float>(PreferenceLoss::kLoss)[pair] = term.loss;
    op.scores.As<float>(PreferenceLoss::kMargin)[pair] = term.margin;
    op.scores.As<float>(PreferenceLoss::kIsWin)[pair] = term.margin > 0 ? 1 : 0;
    op.scores.As<float>(PreferenceLoss::kGap)[pair] = gap;
    std::fill(weights + bounds[0], weights + bounds[1], term.chosen_slope);
    std::fill(weights + bounds[1], weights + bounds[2], term.rejected_slope);
  }
}

}  // namespace lockstep::cpu
