#include "kernels/op_rules/rules.h"

namespace lockstep::op_rules {
namespace {

absl::Status CheckConvolutionInputs(const ConvolutionForward& op) {
  return Require(
      "Convolution",
      {RULE(op.in.present() && op.weight.present()),
       RULE(op.weight.rows == op.in.cols),
       RULE(op.weight.cols > 0 && op.weight.cols <= kMaxConvolutionTaps),
       RULE(IsIndex(op.positions, op.in.rows)),
       RULE(op.head_size == 0 || Divides(op.head_size, op.in.cols)),
       RULE(op.head_size <= kMaxDeltaHeadSize),
       RULE(HaveTypeOf(op.in, {op.weight}))});
}

absl::Status CheckDeltaGateInputs(const DeltaGatesForward& op) {
  return Require(
      "DeltaGates",
      {RULE(op.a.present() && Like(op.b, op.a) && HaveTypeOf(op.a, {op.b})),
       RULE(Is(op.a_log, 1, op.a.cols) && Like(op.dt_bias, op.a_log)),
       RULE(IsFp32OrTypeOf(op.a_log, op.a)),
       RULE(IsFp32OrTypeOf(op.dt_bias, op.a))});
}

absl::Status CheckDeltaRuleInputs(const DeltaRuleForward& op) {
  RETURN_IF_ERROR(
      Require("DeltaRule", {RULE(Divides(op.key_size, op.q.cols)),
                            RULE(Divides(op.beta.cols, op.v.cols))}));
  const DeltaRuleShape shape = op.shape();
  return Require(
      "DeltaRule",
      {RULE(op.q.present() && Like(op.k, op.q)),
       RULE(op.v.present() && op.v.rows == shape.tokens),
       RULE(Is(op.beta, shape.tokens, shape.value_heads)),
       RULE(Like(op.log_decay, op.beta)),
       RULE(Divides(shape.key_heads, shape.value_heads)),
       RULE(std::max(shape.key_size, shape.value_size) <= kMaxDeltaHeadSize),
       RULE(shape.tokens > 0 && Divides(op.sequence_length, shape.tokens)),
       RULE(IsIndex(op.positions, shape.tokens)), RULE(op.scale > 0),
       RULE(HaveTypeOf(op.q, {op.k, op.v})),
       RULE(IsFp32(op.log_decay) && IsFp32(op.beta))});
}

bool IsWorkspace(const Tensor& t, int64_t values) {
  return t.present() && t.rows == 1 && t.cols >= values && IsFp32(t) &&
         reinterpret_cast<uintptr_t>(t.data) % 16 == 0;
}

bool CanGate(const Tensor& gate, const Tensor& x) {
  return x.present() && (Like(gate, x) || Is(gate, x.rows, 1));
}

}  // namespace

absl::Status Check(const ConvolutionForward& op) {
  RETURN_IF_ERROR(CheckConvolutionInputs(op));
  return Require(
      "ConvolutionForward",
      {RULE(Like(op.out, op.in) && op.out.data != op.in.data),
       RULE(!op.tail.present() || Is(op.tail, op.weight.cols - 1, op.in.cols)),
       RULE(HaveTypeOf(op.in, {op.out, op.tail}))});
}

absl::Status Check(const ConvolutionBackward& op) {
  const ConvolutionForward& in = op.forward;
  RETURN_IF_ERROR(CheckConvolutionInputs(in));
  return Require(
      "ConvolutionBackward",
      {RULE(!in.tail.present()),
       RULE(Like(op.d_out, in.in) && Like(op.d_in, in.in)),
       RULE(op.d_in.data != op.d_out.data && op.d_in.data != in.in.data),
       RULE(HaveTypeOf(in.in, {op.d_out, op.d_in})),
       RULE(AbsentOrLike(op.d_weight, in.weight) && IsFp32(op.d_weight))});
}

absl::Status Check(const DeltaGatesForward& op) {
  RETURN_IF_ERROR(CheckDeltaGateInputs(op));
  return Require("DeltaGatesForward",
                 {RULE(Like(op.log_decay, op.a) && Like(op.beta, op.a)),
                  RULE(IsFp32(op.log_decay) && IsFp32(op.beta))});
}

absl::Status Check(const DeltaGatesBackward& op) {
  const DeltaGatesForward& in = op.forward;
  RETURN_IF_ERROR(CheckDeltaGateInputs(in));
  return Require(
      "DeltaGatesBackward",
      {RULE(Like(op.d_log_decay, in.a) && Like(op.d_beta, in.a)),
       RULE(IsFp32(op.d_log_decay) && IsFp32(op.d_beta)),
       RULE(Like(op.d_a, in.a) && Like(op.d_b, in.a)),
       RULE(HaveTypeOf(in.a, {op.d_a, op.d_b})),
       RULE(AbsentOrLike(op.d_a_log, in.a_log) && IsFp32(op.d_a_log)),
       RULE(AbsentOrLike(op.d_dt_bias, in.a_log) && IsFp32(op.d_dt_bias))});
}

absl::Status Check(const DeltaRuleForward& op) {
  RETURN_IF_ERROR(CheckDeltaRuleInputs(op));
  const DeltaRuleShape shape = op.shape();
  return Require(
      "DeltaRuleForward",
      {RULE(Like(op.out, op.v) && HaveTypeOf(op.v, {op.out})),
       RULE(!op.state.present() ||
            (op.sequence_length == shape.tokens && IsFp32(op.state) &&
             Is(op.state, shape.value_heads * op.key_size, shape.value_size) &&
             op.state.stride == op.state.cols)),
       RULE(IsWorkspace(op.workspace, shape.ForwardWorkspace()))});
}

absl::Status Check(const DeltaRuleBackward& op) {
  const DeltaRuleForward& in = op.forward;
  RETURN_IF_ERROR(CheckDeltaRuleInputs(in));
  return Require(
      "DeltaRuleBackward",
      {RULE(!in.state.present()),
       RULE(Like(op.d_out, in.v) && Like(op.d_v, in.v)),
       RULE(Like(op.d_q, in.q) && Like(op.d_k, in.k)),
       RULE(HaveTypeOf(in.q, {op.d_out, op.d_q, op.d_k, op.d_v})),
       RULE(Like(op.d_log_decay, in.beta) && Like(op.d_beta, in.beta)),
       RULE(IsFp32(op.d_log_decay) && IsFp32(op.d_beta)),
       RULE(IsWorkspace(op.workspace, in.shape().BackwardWorkspace()))});
}

absl::Status Check(const GateForward& op) {
  return Require("GateForward",
                 {RULE(CanGate(op.gate, op.x)), RULE(Like(op.out, op.x)),
                  RULE(AbsentOrLike(op.addend, op.x)),
                  RULE(HaveTypeOf(op.x, {op.gate, op.addend, op.out}))});
}

absl::Status Check(const GateBackward& op) {
  return Require(
      "GateBackward",
      {RULE(CanGate(op.gate, op.x) && Like(op.d_gate, op.gate)),
       RULE(Like(op.d_out, op.x) && Like(op.d_x, op.x)),
       RULE(HaveTypeOf(op.x, {op.gate, op.d_out, op.d_x, op.d_gate}))});
}

}  // namespace lockstep::op_rules
