#include <algorithm>
#include <cmath>
#include <numeric>

#include "kernels/cpu/cpu_ops.h"

namespace lockstep::cpu {

// Too little work to share among threads.
void Run(const PreferenceLoss& op, Context& /*context*/) {
  const auto* losses = op.token_losses.As<float>();
  auto* weights = op.token_weights.As<float>();
  for (int64_t pair = 0; pair < op.bounds.rows; ++pair) {
    const int32_t* bounds = op.bounds.As<int32_t>(pair);
    const auto gap = static_cast<float>(
        std::accumulate(losses + bounds[1], losses + bounds[2], 0.0) -
        std::accumulate(losses + bounds[0], losses + bounds[1], 0.0));
    const float margin = op.beta * (gap - op.reference_gaps.As<float>()[pair]);
    op.scores.As<float>(PreferenceLoss::kLoss)[pair] =
        std::max(-margin, 0.0F) + std::log1p(std::exp(-std::abs(margin)));
    op.scores.As<float>(PreferenceLoss::kMargin)[pair] = margin;
    op.scores.As<float>(PreferenceLoss::kIsWin)[pair] = margin > 0 ? 1 : 0;
    op.scores.As<float>(PreferenceLoss::kGap)[pair] = gap;
    const float slope = op.beta / (1 + std::exp(margin));
    std::fill(weights + bounds[0], weights + bounds[1], slope);
    std::fill(weights + bounds[1], weights + bounds[2], -slope);
  }
}

}  // namespace lockstep::cpu
