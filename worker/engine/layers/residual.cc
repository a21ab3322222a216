#include "worker/engine/layers/residual.h"

#include "worker/engine/layers/norm.h"
#include "worker/engine/linear/fusion.h"
#include "worker/engine/linear/linear.h"

namespace lockstep {
namespace {

void ApplyScalar(const Branch& branch, LayerContext& context,
                 const Tensor& rows) {
  if (branch.scalar == nullptr) return;
  context.stream().Run(Convert{
      .in = rows, .out = rows, .factor = context.Weight(branch.scalar)});
}

}  // namespace

Residual SumResidual(const Residual& residual, LayerContext& context) {
  const auto& [value, addend, sum] = residual;
  if (!addend.present()) return residual;
  context.stream().Run(Convert{.in = addend, .out = sum, .addend = value});
  return {sum};
}

void ReadResidual(const NormLayer& norm, LayerContext& context,
                  const Residual& residual, const Tensor& out,
                  const LinearLayer& reader) {
  const auto& [value, addend, sum] = residual;
  if (norm.present()) {
    NormForward op{.x = value, .addend = addend, .sum = sum, .out = out};
    if (context.work().narrow_residual)
      op.fp8 = FuseConversion(reader, context, Fp8Operand::kInput);
    op.only_fp8 = op.fp8.present() && !NeedsInputValues(reader, context);
    return Forward(norm, context, op);
  }
  const Tensor summed = SumResidual(residual, context).value;
  context.stream().Run(Convert{.in = summed, .out = out});
}

void BackwardReadResidual(const NormLayer& norm, LayerContext& context,
                          const Tensor& residual, const Branch* next,
                          bool is_first) {
  const Tensor d_normed = context[context.model().d_normed];
  const Tensor d_branch = context[context.model().d_branch];
  const Tensor d_residual = ResidualGradient(context);
  const bool is_narrow = context.work().narrow_residual;
  if (is_first && !is_narrow) context.stream().Run(Zero{d_residual});
  if (norm.present()) {
    NormBackward op{.x = residual,
                    .d_out = d_normed,
                    .d_residual = is_narrow ? Tensor() : d_residual,
                    .d_x = d_branch,
                    .accumulate = is_narrow && !is_first};
    if (is_narrow && next != nullptr && next->is_added_as_is())
      op.fp8 = FuseConversion(*next->linear_layers().back(), context,
                              Fp8Operand::kOutputGradient);
    return Backward(norm, context, op);
  }
  context.stream().Run(Convert{.in = d_normed,
                               .out = d_residual,
                               .addend = is_first ? Tensor() : d_residual});
  if (!is_narrow)
    context.stream().Run(Convert{.in = d_residual, .out = d_branch});
}

LayerOutput OutputFor(const Branch& branch, const LayerContext& context,
                      BufferId to) {
  if (context.work().narrow_residual && branch.is_added_as_is())
    return {context[to], context[branch.residual]};
  return {context[branch.norm_after.present() ? branch.result
                                              : context.model().branch]};
}

Residual FinishBranch(const Branch& branch, LayerContext& context,
                      BufferId to) {
  const Tensor added = context[context.model().branch];
  const Tensor residual = context[branch.residual];
  if (branch.norm_after.present())
    Forward(branch.norm_after, context,
            {.x = context[branch.result], .out = added});
  if (!context.work().narrow_residual && !branch.scale &&
      branch.scalar == nullptr)
    return {residual, added, context[to]};
  if (!branch.is_added_as_is())
    context.stream().Run(
        Convert{added, context[to], residual, branch.scale.value_or(1)});
  ApplyScalar(branch, context, context[to]);
  return {context[to]};
}

Tensor BackwardFinishBranch(const Branch& branch, LayerContext& context) {
  constexpr Fp8Operand kOperand = Fp8Operand::kOutputGradient;
  const Tensor d_result = context[context.model().d_result];
  Tensor gradient = context[context.model().d_branch];
  ApplyScalar(branch, context, ResidualGradient(context));
  if (!context.work().narrow_residual) ApplyScalar(branch, context, gradient);
  if (branch.scale) {
    context.stream().Run(
        Convert{.in = gradient, .out = d_result, .scale = *branch.scale});
    gradient = d_result;
  }
  if (!branch.norm_after.present()) return gradient;
  const LinearLayer& last = *branch.linear_layers().back();
  Backward(branch.norm_after, context,
           {.x = context[branch.result],
            .d_out = gradient,
            .d_x = d_result,
            .fp8 = FuseConversion(last, context, kOperand),
            .only_fp8 = OnlyInFp8(last, context, kOperand).present()});
  return d_result;
}

Tensor ResidualGradient(const LayerContext& context) {
  return context[context.work().narrow_residual ? context.model().d_branch
                                                : context.model().d_residual];
}

}  // namespace lockstep
