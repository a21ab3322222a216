#include "base/mxfp4.h"
#include "base/nf4.h"
#include "kernels/op_rules/rules.h"

namespace lockstep::op_rules {
namespace {

bool IsExpertCount(int64_t count) { return count > 0 && count <= kMaxExperts; }
bool IsEnds(const Tensor& ends, int64_t experts) {
  return IsExpertCount(experts) && IsIndex(ends, experts);
}
// An index for each pick of each token. Rows are counted in 32 bits too.
bool HoldsPicks(const Tensor& t, int64_t tokens) {
  return t.present() && t.dtype == DType::kI32 && t.rows == tokens &&
         tokens > 0 && t.cols > 0 && t.cols <= kMaxExpertsPerToken &&
         t.size() <= INT32_MAX;
}
bool HoldsScores(const Tensor& t) {
  return t.present() && IsFp32(t) && t.rows > 0 && IsExpertCount(t.cols);
}
bool IsFp32Like(const Tensor& t, const Tensor& other) {
  return Like(t, other) && IsFp32(t);
}
bool AbsentOrFp32Like(const Tensor& t, const Tensor& other) {
  return !t.present() || IsFp32Like(t, other);
}
bool IsDisjoint(const TensorStack& stack) {
  return stack.present() && stack.count > 0 &&
         (stack.count == 1 || stack.spacing >= stack.first.rows);
}

absl::Status CheckRouting(std::string_view name, const RouteTokens& op) {
  return Require(name, {RULE(HoldsScores(op.probabilities)),
                        RULE(HoldsPicks(op.picks, op.probabilities.rows)),
                        RULE(op.picks.cols <= op.probabilities.cols),
                        RULE(IsFp32Like(op.weights, op.picks))});
}

absl::Status CheckScaling(std::string_view name, const ScalePicks& op,
                          const Tensor& result) {
  return Require(
      name,
      {RULE(HoldsPicks(op.picks, op.weights.rows)),
       RULE(IsFp32Like(op.weights, op.picks) && IsFp32Like(result, op.picks)),
       RULE(Is(op.scales, 1, op.scales.cols) && IsFloat(op.scales)),
       RULE(IsExpertCount(op.scales.cols))});
}

}  // namespace

absl::Status Check(const RouteTokens& op) {
  RETURN_IF_ERROR(CheckRouting("RouteTokens", op));
  return Require("RouteTokens",
                 {RULE(IsFp32Like(op.logits, op.probabilities)),
                  RULE(!op.bias.present() || Is(op.bias, 1, op.logits.cols)),
                  RULE(IsFloat(op.bias))});
}

absl::Status Check(const RouteTokensBackward& op) {
  const RouteTokens& in = op.forward;
  RETURN_IF_ERROR(CheckRouting("RouteTokensBackward", in));
  return Require(
      "RouteTokensBackward",
      {RULE(IsFp32Like(op.d_weights, in.weights)),
       RULE(AbsentOrFp32Like(op.d_probabilities, in.probabilities)),
       RULE(Like(op.d_logits, in.probabilities) && IsFloat(op.d_logits))});
}

absl::Status Check(const ScalePicks& op) {
  return CheckScaling("ScalePicks", op, op.out);
}

absl::Status Check(const ScalePicksBackward& op) {
  RETURN_IF_ERROR(CheckScaling("ScalePicksBackward", op.forward, op.d_weights));
  return Require("ScalePicksBackward",
                 {RULE(AbsentOrFp32Like(op.d_scales, op.forward.scales))});
}

absl::Status Check(const SortPicks& op) {
  return Require("SortPicks",
                 {RULE(HoldsPicks(op.picks, op.rows.rows)),
                  RULE(IsEnds(op.ends, op.ends.cols)),
                  RULE(Like(op.rows, op.picks) && op.rows.dtype == DType::kI32),
                  RULE(IsIndex(op.tokens, op.picks.size()))});
}

absl::Status Check(const CombineExperts& op) {
  return Require("CombineExperts",
                 {RULE(op.out.present() && HoldsPicks(op.rows, op.out.rows)),
                  RULE(Is(op.in, op.rows.size(), op.out.cols)),
                  RULE(AbsentOrFp32Like(op.weights, op.rows)),
                  RULE(AbsentOrLike(op.addend, op.out)),
                  RULE(HaveTypeOf(op.in, {op.addend, op.out}))});
}

absl::Status Check(const CombineExpertsBackward& op) {
  return Require(
      "CombineExpertsBackward",
      {RULE(op.d_out.present() && HoldsPicks(op.rows, op.d_out.rows)),
       RULE(Is(op.in, op.rows.size(), op.d_out.cols) && Like(op.d_in, op.in)),
       RULE(IsFp32Like(op.weights, op.rows)),
       RULE(IsFp32Like(op.d_weights, op.rows)),
       RULE(HaveTypeOf(op.in, {op.d_out, op.d_in}))});
}

absl::Status Check(const TallyRouting& op) {
  const Tensor& scores = op.probabilities;
  return Require(
      "TallyRouting",
      {RULE(HoldsScores(scores)), RULE(HoldsPicks(op.picks, scores.rows)),
       RULE(IsIndex(op.positions, scores.rows)),
       RULE(IsIndex(op.targets, scores.rows)),
       RULE(IsFp32Like(op.pick_counts, scores)),
       RULE(IsFp32Like(op.probability_sums, scores)),
       RULE(Is(op.loads, 1, scores.cols) && op.loads.dtype == DType::kF64)});
}

absl::Status Check(const BalanceLoss& op) {
  const Tensor& counts = op.pick_counts;
  return Require(
      "BalanceLoss",
      {RULE(HoldsScores(counts)), RULE(IsFp32Like(op.probability_sums, counts)),
       RULE(IsIndex(op.positions, counts.rows)),
       RULE(IsIndex(op.targets, counts.rows)), RULE(op.layers > 0),
       RULE(Is(op.losses, 1, counts.rows) && IsFp32(op.losses)),
       RULE(AbsentOrFp32Like(op.d_probabilities, counts)),
       RULE(!op.d_probabilities.present() ||
            (op.documents != nullptr && op.state != nullptr))});
}

absl::Status Check(const GroupedMatMul& op) {
  RETURN_IF_ERROR(Require(
      "GroupedMatMul", {RULE(IsEnds(op.ends, op.b.count) && op.b.spacing >= 0),
                        RULE(op.a.rows > 0 && op.a.rows <= INT32_MAX),
                        RULE(Is(op.out, op.a.rows, op.out.cols)),
                        RULE(!op.aux.present() || op.aux.rows == op.a.rows),
                        RULE(!op.bias.present() || op.bias.rows == op.b.count),
                        RULE(HaveTypeOf(op.a, {op.out})),
                        RULE(op.epilogue == MatMul::Epilogue::kNone ||
                             op.epilogue >= MatMul::Epilogue::kGated)}));
  return WithContext("GroupedMatMul", Check(op.ForGroup(0, {0, op.a.rows})));
}

absl::Status Check(const GroupedWeightGradient& op) {
  RETURN_IF_ERROR(
      Require("GroupedWeightGradient",
              {RULE(IsEnds(op.ends, op.out.count) && IsDisjoint(op.out)),
               RULE(op.a.rows == op.b.rows && op.a.rows <= INT32_MAX),
               RULE(IsFloat(op.a))}));
  return WithContext("GroupedWeightGradient",
                     Check(op.ForGroup(0, {0, op.a.rows})));
}

absl::Status Check(const GroupedAddRows& op) {
  return Require("GroupedAddRows", {RULE(IsEnds(op.ends, op.out.rows)),
                                    RULE(op.in.present() && IsFloat(op.in)),
                                    RULE(Is(op.out, op.ends.cols, op.in.cols) &&
                                         IsFp32(op.out))});
}

absl::Status Check(const CopyStack& op) {
  return Require("CopyStack",
                 {RULE(IsDisjoint(op.out)),
                  RULE(!op.in.present() || op.in.count == op.out.count),
                  RULE(AbsentOrLike(op.in.first, op.out.first)),
                  RULE(HaveTypeOf(op.out.first, {op.in.first}))});
}

absl::Status Check(const DequantizeStack& op) {
  const bool is_nf4 = op.format == DequantizeStack::Format::kNf4;
  const int64_t block = is_nf4 ? kNf4Block : kMxfp4Block;
  const int64_t rows = op.out.count * op.out.first.rows;
  const int64_t cols = op.out.first.cols;
  return Require(
      "DequantizeStack",
      {RULE(IsEnds(op.ends, op.out.count) && IsDisjoint(op.out)),
       RULE(Divides(block, cols) && IsFloat(op.out.first)),
       RULE(Is(op.packed, rows, cols / 2) && op.packed.dtype == DType::kU8),
       RULE(Is(op.scales, rows, cols / block)),
       RULE(op.scales.dtype == (is_nf4 ? DType::kF32 : DType::kU8))});
}

}  // namespace lockstep::op_rules
