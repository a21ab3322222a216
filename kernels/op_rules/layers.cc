#include "base/nf4.h"
#include "kernels/op_rules/rules.h"

namespace lockstep::op_rules {
namespace {

bool IsBf16(const Tensor& t) { return !t.present() || t.dtype == DType::kBF16; }
bool SuitsFp8(const Tensor& t) {
  return !t.present() ||
         (t.rows % kFp8Multiple == 0 && t.cols % kFp8Multiple == 0 &&
          t.stride * SizeOf(t.dtype) % 16 == 0 &&
          reinterpret_cast<uintptr_t>(t.data) % 16 == 0);
}
bool HoldsInFp8(const Fp8Output& fp8, int64_t rows, int64_t cols) {
  const auto& [out, transposed, scaling] = fp8;
  const DType format = out.present() ? out.dtype : transposed.dtype;
  return scaling != nullptr && IsFp8(format) &&
         (!out.present() || Is(out, rows, cols)) &&
         (!transposed.present() ||
          (Is(transposed, cols, rows) && transposed.dtype == format)) &&
         SuitsFp8(out) && SuitsFp8(transposed);
}
bool AbsentOrFp8Of(const Fp8Output& fp8, const Tensor& values) {
  return !fp8.present() || (IsBf16(values) && SuitsFp8(values) &&
                            HoldsInFp8(fp8, values.rows, values.cols));
}
bool RotatesGroups(const Tensor& table, const Tensor& positions,
                   const Tensor& x, const Tensor& weight) {
  return !table.present() ||
         (table.cols == weight.cols && table.cols % 2 == 0 && IsFp32(table) &&
          Is(positions, 1, x.rows) && positions.dtype == DType::kI32);
}
bool AbsentOrAsWide(const Tensor& t, const Tensor& other) {
  return !t.present() || t.cols == other.cols;
}
bool HoldsStats(const Tensor& stats, const Tensor& x, const Tensor& weight) {
  return Divides(weight.cols, x.cols) && IsFp32(stats) &&
         Is(stats, x.rows, 2 * x.cols / weight.cols);
}
bool Activates(Activation kind, const Tensor& in, const Tensor& out) {
  return Is(in, out.rows, IsGated(kind) ? 2 * out.cols : out.cols);
}
bool HoldsLogSumExp(const Tensor& t, const Tensor& q, int64_t head_size) {
  return head_size > 0 && Is(t, q.rows, q.cols / head_size) && IsFp32(t);
}

absl::Status CheckTypes(const MatMul& op) {
  if (!IsFp8(op.a.dtype)) {
    return Require("MatMul",
                   {RULE(HaveTypeOf(op.a, {op.b, op.bias})),
                    RULE(IsFp32OrTypeOf(op.out, op.a)),
                    RULE(op.a_scaling == nullptr && op.b_scaling == nullptr),
                    RULE(!op.fp8.present() && !op.fast_accumulation)});
  }
  return Require(
      "MatMul",
      {RULE(op.b.dtype == DType::kE4M3),
       RULE(op.a_scaling != nullptr && op.b_scaling != nullptr),
       RULE(!op.transpose_a && op.transpose_b),
       RULE(IsBf16(op.out) || op.out.dtype == DType::kF32),
       RULE(IsBf16(op.bias) && (!op.bias.present() || IsBf16(op.out))),
       RULE(SuitsFp8(op.a) && SuitsFp8(op.b) && SuitsFp8(op.out) &&
            SuitsFp8(op.addend)),
       RULE(op.fp8.present() ? op.is_gated() : !op.has_epilogue())});
}

absl::Status CheckGatedEpilogue(const MatMul& op) {
  const bool is_forward = op.epilogue == MatMul::Epilogue::kGated;
  const int64_t rows = op.out.rows;
  const int64_t cols = is_forward ? op.out.cols / 2 : 2 * op.out.cols;
  RETURN_IF_ERROR(
      Require("MatMul",
              {RULE(IsGated(op.activation)),
               RULE(is_forward ? op.out.cols % 2 == 0 : !op.bias.present()),
               RULE(!op.accumulate && !op.addend.present() && op.scale == 1)}));
  if (!op.fp8.present()) {
    return Require("MatMul", {RULE(Is(op.aux, rows, cols)),
                              RULE(HaveTypeOf(op.a, {op.aux, op.out}))});
  }
  return Require("MatMul",
                 {RULE(op.activation == Activation::kSwiGlu),
                  RULE(op.epilogue != MatMul::Epilogue::kGatedGradientAndValue),
                  RULE(is_forward ? !op.aux.present() : Is(op.aux, rows, cols)),
                  RULE(IsBf16(op.out) && IsBf16(op.aux) && SuitsFp8(op.aux)),
                  RULE(HoldsInFp8(op.fp8, rows, cols))});
}

absl::Status CheckEpilogue(const MatMul& op) {
  if (!op.has_epilogue()) return Require("MatMul", {RULE(!op.aux.present())});
  if (op.is_gated()) return CheckGatedEpilogue(op);
  if (op.epilogue == MatMul::Epilogue::kBiasGradient) {
    return Require(
        "MatMul",
        {RULE(op.transpose_a && !op.transpose_b && !op.bias.present()),
         RULE(Is(op.aux, 1, op.out.rows) && IsFp32(op.aux))});
  }
  return Require(
      "MatMul",
      {RULE(Like(op.aux, op.out) && HaveTypeOf(op.a, {op.aux, op.out})),
       RULE(!op.accumulate && !op.addend.present()),
       RULE(op.epilogue == MatMul::Epilogue::kGelu || !op.bias.present())});
}

}  // namespace

absl::Status Check(const Zero& op) {
  return Require("Zero", {RULE(op.out.present())});
}

absl::Status Check(const Convert& op) {
  return Require(
      "Convert",
      {RULE(Like(op.in, op.out)), RULE(IsFloat(op.in) && IsFloat(op.out)),
       RULE(AbsentOrLike(op.addend, op.out) && HaveTypeOf(op.out, {op.addend})),
       RULE(!op.factor.present() || Is(op.factor, 1, 1)),
       RULE(IsFloat(op.factor))});
}

absl::Status Check(const GatherRows& op) {
  return Require("GatherRows", {RULE(IsIndex(op.indexes, op.out.rows)),
                                RULE(op.in.cols == op.out.cols),
                                RULE(HaveTypeOf(op.in, {op.out}))});
}

absl::Status Check(const MatMul& op) {
  const int64_t m = op.out.rows;
  const int64_t n = op.out.cols;
  const int64_t k = op.transpose_a ? op.a.rows : op.a.cols;
  RETURN_IF_ERROR(CheckTypes(op));
  RETURN_IF_ERROR(CheckEpilogue(op));
  return Require(
      "MatMul",
      {RULE(k > 0),
       RULE(AbsentOrLike(op.addend, op.out) && HaveTypeOf(op.out, {op.addend})),
       RULE(op.transpose_a ? Is(op.a, k, m) : Is(op.a, m, k)),
       RULE(op.transpose_b ? Is(op.b, n, k) : Is(op.b, k, n)),
       RULE(!op.bias.present() || Is(op.bias, 1, n)),
       RULE(op.accumulate + (op.bias.present() || op.addend.present()) +
                (op.scale != 1) <=
            1)});
}

absl::Status Check(const QuantizeFp8& op) {
  const bool is_gradient = op.source == QuantizeFp8::Source::kSwiGluGradient;
  const Fp8Output fp8{op.out, op.transposed, op.scaling};
  return Require(
      "QuantizeFp8",
      {RULE(op.in.present() && IsBf16(op.in) && IsBf16(op.d_out)),
       RULE(is_gradient ? Activates(Activation::kSwiGlu, op.in, op.d_out)
                        : !op.d_out.present()),
       RULE(HoldsInFp8(fp8, op.in.rows, op.cols())),
       RULE(SuitsFp8(op.in) && SuitsFp8(op.d_out))});
}

absl::Status Check(const AddRows& op) {
  return Require("AddRows",
                 {RULE(Is(op.out, 1, op.in.cols)), RULE(IsFloat(op.in)),
                  RULE(IsFp32(op.out) ||
                       (op.in.rows == 1 && op.out.dtype == op.in.dtype))});
}

absl::Status Check(const DequantizeNf4& op) {
  return Require("DequantizeNf4",
                 {RULE(Is(op.packed, 1, CeilDiv(op.out.size(), 2))),
                  RULE(Is(op.scales, 1, CeilDiv(op.out.size(), kNf4Block))),
                  RULE(op.packed.dtype == DType::kU8),
                  RULE(op.scales.dtype == DType::kF32 && IsFloat(op.out))});
}

absl::Status Check(const EmbeddingForward& op) {
  return Require("EmbeddingForward",
                 {RULE(IsIndex(op.tokens, op.out.rows)),
                  RULE(IsIndex(op.positions, op.out.rows)),
                  RULE(op.token_table.cols == op.out.cols),
                  RULE(AbsentOrAsWide(op.position_table, op.out)),
                  RULE(HaveTypeOf(op.token_table, {op.position_table})),
                  RULE(IsFp32OrTypeOf(op.out, op.token_table))});
}

absl::Status Check(const EmbeddingBackward& op) {
  return Require(
      "EmbeddingBackward",
      {RULE(IsIndex(op.tokens, op.d_out.rows)),
       RULE(IsIndex(op.positions, op.d_out.rows)),
       RULE(AbsentOrAsWide(op.d_token_table, op.d_out)),
       RULE(AbsentOrAsWide(op.d_position_table, op.d_out)),
       RULE(IsFloat(op.d_token_table) && IsFloat(op.d_position_table)),
       RULE(IsFloat(op.d_out)),
       RULE(IsFp32(op.d_out) ||
            (IsFp32OrTypeOf(op.d_token_table, op.d_out) &&
             IsFp32OrTypeOf(op.d_position_table, op.d_out)))});
}

absl::Status Check(const NormForward& op) {
  return Require(
      "NormForward",
      {RULE(Like(op.out, op.x)), RULE(AbsentOrLike(op.addend, op.x)),
       RULE(!op.addend.present() || Like(op.sum, op.x)),
       RULE(AbsentOrLike(op.bias, op.weight)),
       RULE(HoldsStats(op.stats, op.x, op.weight)),
       RULE(HaveTypeOf(op.out, {op.addend, op.weight, op.bias})),
       RULE(RotatesGroups(op.rope_table, op.positions, op.x, op.weight)),
       RULE(!op.rope_table.present() ||
            (op.x.data != op.out.data && op.x.dtype == op.out.dtype &&
             !op.addend.present() && !op.bias.present() && !op.fp8.present())),
       RULE(AbsentOrFp8Of(op.fp8, op.out)),
       RULE(!op.only_fp8 || op.fp8.present()),
       RULE(IsFp32OrTypeOf(op.x, op.out) && IsFp32(op.sum)),
       RULE(HaveTypeOf(op.x, {op.sum}))});
}

absl::Status Check(const NormBackward& op) {
  return Require(
      "NormBackward",
      {RULE(Like(op.d_out, op.x) && Like(op.d_x, op.x)),
       RULE(AbsentOrLike(op.d_residual, op.x)),
       RULE(AbsentOrLike(op.d_weight, op.weight)),
       RULE(AbsentOrLike(op.d_bias, op.weight)),
       RULE(HoldsStats(op.stats, op.x, op.weight)),
       RULE(HaveTypeOf(op.d_x, {op.d_out, op.weight})),
       RULE(IsFp32OrTypeOf(op.x, op.d_x) && IsFp32(op.d_residual)),
       RULE(RotatesGroups(op.rope_table, op.positions, op.x, op.weight)),
       RULE(!op.rope_table.present() ||
            (op.d_out.data == op.d_x.data && op.x.dtype == op.d_x.dtype &&
             !op.d_residual.present() && !op.accumulate &&
             !op.d_bias.present() && !op.fp8.present())),
       RULE(AbsentOrFp8Of(op.fp8, op.d_x)),
       RULE(!op.only_fp8 || (op.fp8.present() && !op.accumulate)),
       RULE(HaveTypeOf(op.x, {op.d_residual})),
       RULE(!op.accumulate ||
            (!op.d_residual.present() && op.x.dtype == op.d_x.dtype)),
       RULE(IsFp32(op.d_weight) && IsFp32(op.d_bias))});
}

absl::Status Check(const ActivationForward& op) {
  return Require("ActivationForward", {RULE(Activates(op.kind, op.in, op.out)),
                                       RULE(HaveTypeOf(op.in, {op.out}))});
}

absl::Status Check(const ActivationBackward& op) {
  return Require(
      "ActivationBackward",
      {RULE(Activates(op.kind, op.in, op.d_out)), RULE(Like(op.d_in, op.in)),
       RULE(AbsentOrLike(op.out, op.d_out)),
       RULE(HaveTypeOf(op.in, {op.d_out, op.d_in, op.out}))});
}

absl::Status Check(const Rope& op) {
  return Require(
      "Rope",
      {RULE(IsIndex(op.positions, op.x.rows)), RULE(Divides(2, op.table.cols)),
       RULE(op.unrotated >= 0 && Divides(op.head_size(), op.x.cols)),
       RULE(IsFloat(op.x) && IsFp32(op.table))});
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
       RULE(Is(op.log_sum_exp, op.q.rows, op.q.cols / op.head_size)),
       RULE(HaveTypeOf(op.q, {op.k, op.v, op.out})),
       RULE(IsFp32(op.log_sum_exp)), RULE(AbsentOrFp8Of(op.fp8, op.out)),
       RULE(op.fp8.out.dtype != DType::kE5M2 &&
            op.fp8.transposed.dtype != DType::kE5M2)});
}

absl::Status Check(const DecodeAttention& op) {
  return Require("DecodeAttention",
                 {RULE(Divides(op.head_size, op.k.cols)),
                  RULE(Divides(op.k.cols, op.q.cols)),
                  RULE(op.q.rows > 0 && op.q.rows <= op.k.rows),
                  RULE(Like(op.v, op.k) && Like(op.out, op.q)),
                  RULE(op.scale > 0 && op.window >= 0),
                  RULE(!op.log_sum_exp.present() ||
                       HoldsLogSumExp(op.log_sum_exp, op.q, op.head_size)),
                  RULE(HaveTypeOf(op.q, {op.k, op.v, op.out}))});
}

absl::Status Check(const AttentionBackward& op) {
  const AttentionForward& in = op.forward;
  RETURN_IF_ERROR(Check(in));
  const int64_t least_workspace_cols =
      std::min(2 * in.q.cols, in.k.cols + 4 * in.log_sum_exp.cols);
  return Require("AttentionBackward",
                 {RULE(Like(op.d_out, in.q) && Like(op.d_q, in.q)),
                  RULE(Like(op.d_k, in.k) && Like(op.d_v, in.v)),
                  RULE(Is(op.workspace, in.q.rows, op.workspace.cols)),
                  RULE(op.workspace.cols >= least_workspace_cols),
                  RULE(op.workspace.stride == op.workspace.cols),
                  RULE(HaveTypeOf(in.q, {op.d_out, op.d_q, op.d_k, op.d_v})),
                  RULE(IsFp32(op.workspace))});
}

absl::Status Check(const ApplySinks& op) {
  return Require("ApplySinks",
                 {RULE(Is(op.sinks, 1, op.log_sum_exp.cols)),
                  RULE(Divides(op.sinks.cols, op.out.cols)),
                  RULE(op.out.present() && HaveTypeOf(op.out, {op.sinks})),
                  RULE(Is(op.log_sum_exp, op.out.rows, op.sinks.cols)),
                  RULE(IsFp32(op.log_sum_exp))});
}

absl::Status Check(const SinkGradient& op) {
  const ApplySinks& in = op.forward;
  RETURN_IF_ERROR(Check(in));
  return Require(
      "SinkGradient",
      {RULE(Like(op.d_out, in.out) && HaveTypeOf(in.out, {op.d_out})),
       RULE(Like(op.d_sinks, in.sinks) && IsFp32(op.d_sinks))});
}

}  // namespace lockstep::op_rules
