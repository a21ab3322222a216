// The ops of objectives. kernels/ops.h has the notation.
#pragma once

#include <cstdint>

#include "kernels/ops/update.h"

namespace lockstep {

inline constexpr int32_t kIgnoredTarget = -1;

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
  Tensor weights;  // [N] FP32; optional: each loss's factor in that sum
};

// DPO. A pair's gap is its chosen answer's log-probability less its rejected
// one's, its margin is beta · (gap - reference_gap), and its loss -log
// sigmoid(margin).
struct PreferenceLoss {
  enum Score : uint8_t { kLoss, kMargin, kIsWin, kGap, kScoreCount };

  Tensor token_losses;  // [N] FP32
  // [P, 3] I32: where a pair's tokens begin, where the rejected answer's do,
  // and where they end.
  Tensor bounds;
  Tensor reference_gaps;  // [P] FP32
  float beta = 0;
  Tensor scores;  // [kScoreCount, P] FP32
  // [N] FP32: the slope of a pair's loss in each of its tokens'. The others'
  // stay.
  Tensor token_weights;
};

}  // namespace lockstep
