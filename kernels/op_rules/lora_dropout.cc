#include "kernels/op_rules/rules.h"

namespace lockstep::op_rules {
namespace {

// `a` is A or its gradient, and `x` the input or its.
absl::Status CheckMasks(std::string_view name, const DropoutMasks& masks,
                        const TensorStack& a, const Tensor& x) {
  const bool has_experts = masks.ends.present();
  return Require(
      name,
      {RULE(x.present() && x.rows > 0 && x.rows <= INT32_MAX && x.cols > 0),
       RULE(masks.modules > 0 && masks.rank > 0),
       RULE(masks.rate >= 0 && masks.rate < 1),
       RULE(Is(a.first, masks.ranks(), x.cols)),
       RULE(a.count == 1 || a.spacing >= a.first.rows),
       RULE(a.count > 0 && a.count <= kMaxExperts),
       RULE(has_experts ? IsIndex(masks.ends, a.count) : a.count == 1),
       RULE(has_experts ? IsIndex(masks.tokens, x.rows)
                        : !masks.tokens.present()),
       RULE(IsIndex(masks.keys, has_experts ? masks.keys.cols : x.rows))});
}

}  // namespace

absl::Status Check(const LoraProjection& op) {
  RETURN_IF_ERROR(CheckMasks("LoraProjection", op.masks, op.a, op.x));
  return Require("LoraProjection",
                 {RULE(Is(op.u, op.x.rows, op.u.cols)),
                  RULE(op.u.cols >= op.masks.ranks()),
                  RULE(HaveTypeOf(op.x, {op.a.first, op.u}))});
}

absl::Status Check(const LoraWeightGradient& op) {
  RETURN_IF_ERROR(CheckMasks("LoraWeightGradient", op.masks, op.d_a, op.x));
  return Require("LoraWeightGradient",
                 {RULE(Is(op.d_u, op.x.rows, op.masks.ranks())),
                  RULE(HaveTypeOf(op.x, {op.d_u})),
                  RULE(IsFp32OrTypeOf(op.d_a.first, op.x))});
}

absl::Status Check(const LoraInputGradient& op) {
  RETURN_IF_ERROR(CheckMasks("LoraInputGradient", op.masks, op.a, op.d_x));
  return Require("LoraInputGradient",
                 {RULE(Is(op.d_u, op.d_x.rows, op.masks.ranks())),
                  RULE(HaveTypeOf(op.d_x, {op.a.first, op.d_u}))});
}

}  // namespace lockstep::op_rules
