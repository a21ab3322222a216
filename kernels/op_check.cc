#include "kernels/op_check.h"

#include <array>
#include <initializer_list>
#include <string_view>

namespace lockstep {
namespace {

struct Rule {
  bool holds;
  std::string_view text;
};

#define RULE(condition) (Rule{condition, #condition})

absl::Status Require(std::string_view op, std::initializer_list<Rule> rules) {
  for (const Rule& rule : rules) {
    if (!rule.holds) {
      return Error(absl::StatusCode::kInternal, "{} needs {}", op, rule.text);
    }
  }
  return absl::OkStatus();
}

bool Is(const Tensor& t, int64_t rows, int64_t cols) {
  return t.present() && t.rows == rows && t.cols == cols;
}
bool Like(const Tensor& t, const Tensor& other) {
  return Is(t, other.rows, other.cols);
}
bool AbsentOrLike(const Tensor& t, const Tensor& other) {
  return !t.present() || Like(t, other);
}
bool IsWide(const Tensor& t) {
  return t.dtype == DType::kF32 || t.dtype == DType::kF64;
}
bool IsIndex(const Tensor& t, int64_t count) {
  return Is(t, 1, count) && t.dtype == DType::kI32;
}
bool Divides(int64_t divisor, int64_t value) {
  return divisor > 0 && value % divisor == 0;
}
bool HoldsStats(const Tensor& stats, const Tensor& x, const Tensor& weight) {
  return Divides(weight.cols, x.cols) && IsWide(stats) &&
         Is(stats, x.rows, 2 * x.cols / weight.cols);
}
bool Activates(Activation kind, const Tensor& in, const Tensor& out) {
  return Is(in, out.rows,
            kind == Activation::kSwiGlu ? 2 * out.cols : out.cols);
}

absl::Status Check(const Zero& op) {
  return Require("Zero", {RULE(op.out.present())});
}

absl::Status Check(const Convert& op) {
  return Require("Convert", {RULE(Like(op.in, op.out))});
}

absl::Status Check(const MatMul& op) {
  const int64_t m = op.out.rows;
  const int64_t n = op.out.cols;
  const int64_t k = op.transpose_a ? op.a.rows : op.a.cols;
  return Require(
      "MatMul",
      {RULE(k > 0 && op.a.dtype == op.b.dtype),
       RULE(op.transpose_a ? Is(op.a, k, m) : Is(op.a, m, k)),
       RULE(op.transpose_b ? Is(op.b, n, k) : Is(op.b, k, n)),
       RULE(!op.bias.present() || Is(op.bias, 1, n)),
       RULE(!op.accumulate || (IsWide(op.out) && !op.bias.present()))});
}

absl::Status Check(const AddRows& op) {
  return Require("AddRows",
                 {RULE(Is(op.out, 1, op.in.cols) && IsWide(op.out))});
}

absl::Status Check(const EmbeddingForward& op) {
  return Require("EmbeddingForward",
                 {RULE(IsIndex(op.tokens, op.out.rows)),
                  RULE(IsIndex(op.positions, op.out.rows)),
                  RULE(op.token_table.cols == op.out.cols)});
}

absl::Status Check(const EmbeddingBackward& op) {
  return Require("EmbeddingBackward",
                 {RULE(IsIndex(op.tokens, op.d_out.rows)),
                  RULE(IsIndex(op.positions, op.d_out.rows)),
                  RULE(op.d_token_table.cols == op.d_out.cols),
                  RULE(IsWide(op.d_token_table))});
}

absl::Status Check(const NormForward& op) {
  return Require(
      "NormForward",
      {RULE(Like(op.out, op.x)), RULE(AbsentOrLike(op.addend, op.x)),
       RULE(!op.addend.present() || (Like(op.sum, op.x) && IsWide(op.sum))),
       RULE(AbsentOrLike(op.bias, op.weight)),
       RULE(HoldsStats(op.stats, op.x, op.weight))});
}

absl::Status Check(const NormBackward& op) {
  return Require("NormBackward",
                 {RULE(Like(op.d_out, op.x) && Like(op.d_x, op.x)),
                  RULE(AbsentOrLike(op.d_residual, op.x)),
                  RULE(Like(op.d_weight, op.weight)),
                  RULE(AbsentOrLike(op.d_bias, op.weight)),
                  RULE(HoldsStats(op.stats, op.x, op.weight))});
}

absl::Status Check(const ActivationForward& op) {
  return Require("ActivationForward", {RULE(Activates(op.kind, op.in, op.out)),
                                       RULE(op.out.dtype == op.in.dtype)});
}

absl::Status Check(const ActivationBackward& op) {
  return Require(
      "ActivationBackward",
      {RULE(Activates(op.kind, op.in, op.d_out)), RULE(Like(op.d_in, op.in)),
       RULE(AbsentOrLike(op.out, op.d_out)),
       RULE(op.d_out.dtype == op.in.dtype && op.d_in.dtype == op.in.dtype),
       RULE(!op.out.present() || op.out.dtype == op.in.dtype)});
}

absl::Status Check(const Rope& op) {
  return Require("Rope", {RULE(IsIndex(op.positions, op.x.rows)),
                          RULE(Divides(2, op.table.cols)),
                          RULE(Divides(op.table.cols, op.x.cols))});
}

absl::Status Check(const AttentionForward& op) {
  RETURN_IF_ERROR(
      Require("Attention", {RULE(Divides(op.head_size, op.k.cols))}));
  return Require(
      "Attention",
      {RULE(Divides(op.k.cols, op.q.cols) && op.k.rows == op.q.rows),
       RULE(Like(op.v, op.k) && Like(op.out, op.q)),
       RULE(Divides(op.sequence_length, op.q.rows)), RULE(op.scale > 0),
       RULE(IsIndex(op.positions, op.q.rows)),
       RULE(Is(op.log_sum_exp, op.q.rows, op.q.cols / op.head_size))});
}

absl::Status Check(const AttentionBackward& op) {
  const AttentionForward& in = op.forward;
  RETURN_IF_ERROR(Check(in));
  return Require("AttentionBackward",
                 {RULE(Like(op.d_out, in.q) && Like(op.d_q, in.q)),
                  RULE(Like(op.d_k, in.k) && Like(op.d_v, in.v)),
                  RULE(Is(op.workspace, in.q.rows, 2 * in.q.cols)),
                  RULE(op.workspace.stride == op.workspace.cols)});
}

absl::Status Check(const CrossEntropy& op) {
  return Require("CrossEntropy",
                 {RULE(op.vocab_size > 0 && op.vocab_size <= op.logits.cols),
                  RULE(IsIndex(op.targets, op.logits.rows)),
                  RULE(Is(op.losses, 1, op.logits.rows) && IsWide(op.losses)),
                  RULE((op.inputs == nullptr) == (op.state == nullptr))});
}

absl::Status Check(const Sum& op) {
  return Require("Sum", {RULE(op.in.rows == 1 && op.total != nullptr)});
}

absl::Status Check(const PlanUpdate& op) {
  return Require("PlanUpdate",
                 {RULE(op.gradient_squares != nullptr && op.state != nullptr)});
}

absl::Status Check(const AdamW& op) {
  const Tensor& w = op.master;
  return Require("AdamW", {RULE(w.rows == 1 && IsWide(w)),
                           RULE(Like(op.gradients, w) && Like(op.weights, w)),
                           RULE(Like(op.moment1, w) && Like(op.moment2, w)),
                           RULE(op.inputs != nullptr && op.state != nullptr)});
}

#undef RULE

}  // namespace

std::string_view NameOf(const Op& op) {
  constexpr auto kNames = std::to_array<std::string_view>(
      {"Zero", "Convert", "MatMul", "AddRows", "EmbeddingForward",
       "EmbeddingBackward", "NormForward", "NormBackward", "ActivationForward",
       "ActivationBackward", "Rope", "AttentionForward", "AttentionBackward",
       "CrossEntropy", "Sum", "PlanUpdate", "AdamW"});
  static_assert(kNames.size() == std::variant_size_v<Op>);
  return kNames[op.index()];
}

absl::Status CheckOp(const Op& op) {
  return std::visit([](const auto& typed) { return Check(typed); }, op);
}

}  // namespace lockstep
