// The ops of objectives. kernels/ops.h has the notation.
#pragma once

#include <cstdint>

#include "kernels/ops/update.h"

namespace lockstep {

inline constexpr int32_t kIgnoredTarget = -1;

// With r = exp(-cross-entropy - sampler_logprob), a token's loss is
// -min(r · advantage, clamp(r, 1 - low, 1 + high) · advantage). All the tensors
// are [N] FP32. Where the target is ignored, the results are 0.
struct PolicyLoss {
  // log r is cut to this, so that no input overflows.
  static constexpr float kMostLogRatio = 20;
  struct Clip {
    float low = 0;
    float high = 0;
  };

  bool present() const { return advantages.present(); }
  PolicyLoss Cols(Range cols) const {
    return {sampler_logprobs.Cols(cols), advantages.Cols(cols), clip,
            is_clipped.Cols(cols), sampler_kl.Cols(cols)};
  }

  Tensor sampler_logprobs;
  Tensor advantages;
  Clip clip;
  Tensor is_clipped;  // 1 where a bound on r takes the gradient away, or else 0
  Tensor sampler_kl;  // r - 1 - log r
};

// losses = each token's cross-entropy, 0 where the target is ignored. With
// `inputs` and `state`, the logits are then replaced by the gradient of
// sum(losses) * loss_scale / trained_tokens.
struct CrossEntropy {
  Tensor logits;  // [N, >= V] compute; spare columns get a zero gradient
  int64_t vocab_size = 0;
  Tensor targets;  // [N] I32
  Tensor losses;   // [N] FP32
  const StepInputs* inputs = nullptr;
  const UpdateState* state = nullptr;
  Tensor weights;     // [N] FP32; optional: each loss's factor in that sum
  PolicyLoss policy;  // Optional, without weights: `losses` are then its own.
  // If positive, each logit z counts as logit_cap · tanh(z / logit_cap). The
  // gradient is still z's.
  float logit_cap = 0;
};

// A pair's gap is its chosen answer's log-probability less its rejected one's.
// With m for an answer's mean log-probability, and o = m - log(1 - exp(m)):
//           margin                        loss
//   kDpo    beta · (gap - reference_gap)  -log sigmoid(margin)
//   kSimpo  beta · (m_c - m_r)            -log sigmoid(margin - gamma)
//   kOrpo   beta · (m_c - m_r)            -beta · log sigmoid(o_c - o_r)
struct PreferenceLoss {
  // 1 - exp(m) is at least this, since FP32 can round a cross-entropy to 0.
  static constexpr float kLeastDoubt = 1e-7F;
  enum class Kind : uint8_t { kDpo, kOrpo, kSimpo };
  struct Formula {
    Kind kind = Kind::kDpo;
    float beta = 0;
    float gamma = 0;  // 0 but for kSimpo.
  };
  enum Input : uint8_t {
    kReferenceGap,
    // The trained ones, and at least 1.
    kChosenTokens,
    kRejectedTokens,
    // Added to the slope of each chosen token, but not to the pair's loss.
    kSftWeight,
    kInputCount,
  };
  enum Score : uint8_t { kLoss, kMargin, kIsWin, kGap, kScoreCount };

  Tensor token_losses;  // [N] FP32
  // [P, 3] I32: where a pair's tokens begin, where the rejected answer's do,
  // and where they end.
  Tensor bounds;
  Tensor inputs;  // [P, kInputCount] FP32
  Formula formula;
  Tensor scores;  // [kScoreCount, P] FP32
  // [N] FP32: the slope of a pair's loss in each of its tokens'. The others'
  // stay.
  Tensor token_weights;
};

}  // namespace lockstep
