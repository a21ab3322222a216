#include "kernels/op_rules/rules.h"

namespace lockstep::op_rules {

absl::Status Check(const Sum& op) {
  return Require("Sum", {RULE(op.in.rows == 1 && op.total != nullptr),
                         RULE(IsFloat(op.in))});
}

absl::Status Check(const PlanUpdate& op) {
  return Require("PlanUpdate",
                 {RULE(op.gradient_squares != nullptr && op.state != nullptr)});
}

absl::Status Check(const AdamW& op) {
  const Tensor& w = op.master;
  return Require("AdamW",
                 {RULE(w.rows == 1),
                  RULE(IsFp32(w) ||
                       (w.dtype == DType::kBF16 && op.weights.data == w.data)),
                  RULE(HaveTypeOf(w, {op.gradients, op.moment1, op.moment2})),
                  RULE(IsFloat(op.weights)),
                  RULE(Like(op.gradients, w) && Like(op.weights, w)),
                  RULE(Like(op.moment1, w) && Like(op.moment2, w)),
                  RULE(op.inputs != nullptr && op.state != nullptr)});
}

absl::Status Check(const UpdateFp8Scalings& op) {
  return Require("UpdateFp8Scalings",
                 {RULE(op.all.dtype == DType::kF32 && op.all.cols % 4 == 0 &&
                       op.all.stride % 4 == 0),
                  RULE(op.rank >= 0 && op.rank < op.all.rows)});
}

}  // namespace lockstep::op_rules
