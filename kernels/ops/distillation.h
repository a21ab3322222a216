// The op of distillation. kernels/ops.h has the notation.
#pragma once

#include <cstdint>

#include "kernels/ops/losses.h"

namespace lockstep {

// With p and q the softmaxes of the student's and the teacher's logits over
// `temperature`, both over the first `shared_vocab_size` columns:
// divergences = KL(q || p), or KL(p || q) if `reverse`. cross_entropies are
// CrossEntropy's losses. Both are 0 where the target is ignored. With `inputs`
// and `state`, the student's logits are then replaced by the gradient of
//   sum(divergence_weight · divergences + cross_entropy_weight ·
//       cross_entropies) · loss_scale / trained_tokens.
struct DistillationLoss {
  Tensor logits;  // [N, >= V] compute; spare columns get a zero gradient
  int64_t vocab_size = 0;
  Tensor teacher_logits;          // [N, >= shared_vocab_size] compute
  int64_t shared_vocab_size = 0;  // At most V.
  Tensor targets;                 // [N] I32
  float temperature = 1;
  bool reverse = false;
  float divergence_weight = 1;
  float cross_entropy_weight = 0;
  Tensor divergences;      // [N] FP32
  Tensor cross_entropies;  // [N] FP32
  const StepInputs* inputs = nullptr;
  const UpdateState* state = nullptr;
  // As CrossEntropy's, before the temperature.
  float logit_cap = 0;
  float teacher_logit_cap = 0;
};

}  // namespace lockstep
