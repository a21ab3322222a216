#include "kernels/op_rules/rules.h"

namespace lockstep::op_rules {

absl::Status Check(const CrossEntropy& op) {
  const PolicyLoss& policy = op.policy;
  const auto is_for_each_token = [&](const Tensor& tensor) {
    return policy.present() ? Like(tensor, op.losses) && IsFp32(tensor)
                            : !tensor.present();
  };
  return Require(
      "CrossEntropy",
      {RULE(AbsentOrLike(op.weights, op.losses) && IsFp32(op.weights)),
       RULE(op.vocab_size > 0 && op.vocab_size <= op.logits.cols),
       RULE(IsIndex(op.targets, op.logits.rows)),
       RULE(Is(op.losses, 1, op.logits.rows) && IsFp32(op.losses)),
       RULE(IsFloat(op.logits)), RULE(op.logit_cap >= 0),
       RULE(!policy.present() || !op.weights.present()),
       RULE(is_for_each_token(policy.sampler_logprobs)),
       RULE(is_for_each_token(policy.advantages)),
       RULE(is_for_each_token(policy.is_clipped)),
       RULE(is_for_each_token(policy.sampler_kl)),
       RULE((op.inputs == nullptr) == (op.state == nullptr))});
}

absl::Status Check(const PreferenceLoss& op) {
  const int64_t pairs = op.bounds.rows;
  return Require("PreferenceLoss",
                 {RULE(op.bounds.cols == 3 && op.bounds.dtype == DType::kI32),
                  RULE(Is(op.inputs, pairs, PreferenceLoss::kInputCount)),
                  RULE(Is(op.scores, PreferenceLoss::kScoreCount, pairs)),
                  RULE(op.token_losses.rows == 1 &&
                       Like(op.token_weights, op.token_losses)),
                  RULE(IsFp32(op.token_losses) && IsFp32(op.inputs) &&
                       IsFp32(op.scores) && IsFp32(op.token_weights))});
}

}  // namespace lockstep::op_rules
