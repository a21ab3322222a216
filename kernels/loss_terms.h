// The scalar arithmetic of the losses in kernels/ops/losses.h, which the CPU
// and CUDA back ends share.
#pragma once

#include <cmath>

#include "kernels/ops/losses.h"

#ifdef __CUDACC__
#define LOCKSTEP_HOST_DEVICE __host__ __device__
#else
#define LOCKSTEP_HOST_DEVICE
#endif

namespace lockstep {

struct PolicyTerm {
  float loss;
  float slope;  // In the token's cross-entropy.
  float is_clipped;
  float sampler_kl;
};

LOCKSTEP_HOST_DEVICE inline PolicyTerm PolicyTermOf(float cross_entropy,
                                                    float sampler_logprob,
                                                    float advantage,
                                                    PolicyLoss::Clip clip) {
  const float uncapped = -cross_entropy - sampler_logprob;
  const bool is_capped = uncapped > PolicyLoss::kMostLogRatio;
  const float log_ratio = is_capped ? PolicyLoss::kMostLogRatio : uncapped;
  const float ratio = expf(log_ratio);
  const float bound = advantage > 0 ? 1 + clip.high : 1 - clip.low;
  const bool is_bounded = bound * advantage < ratio * advantage;
  const bool is_clipped = is_bounded || (is_capped && advantage < 0);
  return {-(is_bounded ? bound : ratio) * advantage,
          is_clipped ? 0 : ratio * advantage, is_clipped ? 1.0F : 0.0F,
          expm1f(log_ratio) - log_ratio};
}

// What PreferenceLoss knows of a pair.
struct PairSums {
  // The answers' cross-entropies, and the second less the first.
  float chosen;
  float rejected;
  float gap;
  float chosen_tokens;
  float rejected_tokens;
  float reference_gap;
  float sft_weight;
};

struct PairTerm {
  float loss;
  float margin;
  // In the cross-entropy of each of the answer's tokens.
  float chosen_slope;
  float rejected_slope;
};

LOCKSTEP_HOST_DEVICE inline float MinusLogSigmoid(float x) {
  return fmaxf(-x, 0) + log1pf(expf(-fabsf(x)));
}

LOCKSTEP_HOST_DEVICE inline PairTerm PairTermOf(PreferenceLoss::Formula formula,
                                                const PairSums& pair) {
  const float beta = formula.beta;
  if (formula.kind == PreferenceLoss::Kind::kDpo) {
    const float margin = beta * (pair.gap - pair.reference_gap);
    const float slope = beta / (1 + expf(margin));
    return {MinusLogSigmoid(margin), margin, slope + pair.sft_weight, -slope};
  }
  const float chosen = pair.chosen / pair.chosen_tokens;
  const float rejected = pair.rejected / pair.rejected_tokens;
  const float margin = beta * (rejected - chosen);
  if (formula.kind == PreferenceLoss::Kind::kSimpo) {
    const float slope = beta / (1 + expf(margin - formula.gamma));
    return {MinusLogSigmoid(margin - formula.gamma), margin,
            slope / pair.chosen_tokens + pair.sft_weight,
            -slope / pair.rejected_tokens};
  }
  // 1 - p, where p is the geometric mean of the answer's probabilities.
  const float not_chosen = fmaxf(-expm1f(-chosen), PreferenceLoss::kLeastDoubt);
  const float not_rejected =
      fmaxf(-expm1f(-rejected), PreferenceLoss::kLeastDoubt);
  const float log_odds_ratio =
      (rejected - chosen) + (logf(not_rejected) - logf(not_chosen));
  const float slope = beta / (1 + expf(log_odds_ratio));
  return {beta * MinusLogSigmoid(log_odds_ratio), margin,
          slope / (not_chosen * pair.chosen_tokens) + pair.sft_weight,
          -slope / (not_rejected * pair.rejected_tokens)};
}

}  // namespace lockstep
