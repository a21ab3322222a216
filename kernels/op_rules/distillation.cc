#include "kernels/op_rules/rules.h"

namespace lockstep::op_rules {

absl::Status Check(const DistillationLoss& op) {
  const int64_t tokens = op.logits.rows;
  return Require(
      "DistillationLoss",
      {RULE(op.shared_vocab_size > 0 && op.shared_vocab_size <= op.vocab_size),
       RULE(op.vocab_size <= op.logits.cols),
       RULE(op.teacher_logits.present() && op.teacher_logits.rows == tokens &&
            op.shared_vocab_size <= op.teacher_logits.cols),
       RULE(HaveTypeOf(op.logits, {op.teacher_logits})),
       RULE(IsIndex(op.targets, tokens)), RULE(op.temperature > 0),
       RULE(op.logit_cap >= 0 && op.teacher_logit_cap >= 0),
       RULE(Is(op.divergences, 1, tokens) && IsFp32(op.divergences)),
       RULE(Is(op.cross_entropies, 1, tokens) && IsFp32(op.cross_entropies)),
       RULE((op.inputs == nullptr) == (op.state == nullptr))});
}

}  // namespace lockstep::op_rules
