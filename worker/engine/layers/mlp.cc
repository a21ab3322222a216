#include "worker/engine/layers/mlp.h"

#include <utility>

#include "kernels/unfused.h"
#include "worker/engine/layers/layer_kinds.h"
#include "worker/engine/linear/fusion.h"
#include "worker/engine/linear/linear.h"

namespace lockstep {
namespace {

bool FusesGelu(const MlpLayer& layer, const LayerContext& context) {
  return ActivationOf(layer.spec) == Activation::kGeluTanh &&
         context.work().keeps_mlp_activations() &&
         TakesEpilogue(layer.in, context,
                       {.epilogue = MatMul::Epilogue::kGelu});
}

// Where the activation, or its gradient, can go straight to its reader in FP8.
// Only SwiGLU has ops for that.
Fp8Output StraightToFp8(const MlpLayer& layer, const LayerContext& context,
                        Fp8Operand operand) {
  if (ActivationOf(layer.spec) != Activation::kSwiGlu) return {};
  return OnlyInFp8(operand == Fp8Operand::kInput ? layer.out : layer.in,
                   context, operand);
}

bool BackwardRecomputesActivated(const MlpLayer& layer,
                                 const LayerContext& context) {
  return !context.work().keeps_mlp_activations() &&
         NeedsInputValues(layer.out, context);
}

MatMul InputToHidden(const MlpLayer& layer, const LayerContext& context) {
  return {.a = context[layer.input],
          .out = context[layer.hidden],
          .activation = ActivationOf(layer.spec)};
}

// Leaves the activation of `hidden` prepared for the second linear layer.
void Activate(const MlpLayer& layer, LayerContext& context) {
  const Tensor hidden = context[layer.hidden];
  const Fp8Output fp8 = StraightToFp8(layer, context, Fp8Operand::kInput);
  if (fp8.present())
    return context.stream().Run(
        QuantizeInto(fp8, {QuantizeFp8::Source::kSwiGlu, hidden}));
  context.stream().Run(ActivationForward{ActivationOf(layer.spec), hidden,
                                         context[layer.activated]});
  PrepareInput(layer.out, context, context[layer.activated]);
}

// The first linear layer and Activate, as one op where they can be.
void ExpandAndActivate(const MlpLayer& layer, LayerContext& context) {
  const Tensor activated = context[layer.activated];
  MatMul op = InputToHidden(layer, context);
  if (layer.spec.is_gated()) {
    MatMul fused = op;
    fused.epilogue = MatMul::Epilogue::kGated;
    fused.fp8 = StraightToFp8(layer, context, Fp8Operand::kInput);
    if (!fused.fp8.present()) fused.aux = activated;
    if (TakesEpilogue(layer.in, context, fused)) op = fused;
  } else if (FusesGelu(layer, context)) {
    op.epilogue = MatMul::Epilogue::kGelu;
    op.aux = std::exchange(op.out, activated);
  }
  Forward(layer.in, context, op);
  if (!op.has_epilogue()) return Activate(layer, context);
  if (!op.fp8.present()) PrepareInput(layer.out, context, activated);
}

// Goes back through the second linear layer's input and the activation, and
// leaves the gradient over `hidden`. With `recompute`, `d_activated` ends as
// the activation itself. Returns whether the gradient was written in FP8
// instead.
bool BackwardActivation(const MlpLayer& layer, LayerContext& context,
                        const Tensor& d_out, bool recompute) {
  const Tensor hidden = context[layer.hidden];
  const MatMul fused{
      .a = d_out,
      .out = context[layer.d_activated],
      .epilogue = recompute ? MatMul::Epilogue::kGatedGradientAndValue
                            : MatMul::Epilogue::kGatedGradient,
      .aux = hidden,
      .activation = ActivationOf(layer.spec),
      .fp8 = recompute
                 ? Fp8Output()
                 : StraightToFp8(layer, context, Fp8Operand::kOutputGradient)};
  if (layer.spec.is_gated() && TakesEpilogue(layer.out, context, fused)) {
    BackwardInput(layer.out, context, fused);
    return fused.fp8.present();
  }
  BackwardInput(layer.out, context, WithoutEpilogue(fused));
  if (fused.fp8.present()) {
    context.stream().Run(QuantizeInto(
        fused.fp8, {QuantizeFp8::Source::kSwiGluGradient, hidden, fused.out}));
  } else {
    context.stream().Run(ActivationBackward{fused.activation, hidden, fused.out,
                                            hidden,
                                            recompute ? fused.out : Tensor()});
  }
  return fused.fp8.present();
}

// Goes back through the second linear layer and the activation. Returns the
// gradient of `hidden`, prepared for the first.
Tensor BackwardToHidden(const MlpLayer& layer, LayerContext& context,
                        const Tensor& d_out) {
  const Tensor hidden = context[layer.hidden];
  const Tensor d_activated = context[layer.d_activated];
  if (FusesGelu(layer, context)) {
    Backward(layer.out, context, context[layer.activated],
             {.a = d_out,
              .out = d_activated,
              .epilogue = MatMul::Epilogue::kGeluGradient,
              .aux = hidden});
    PrepareGradient(layer.in, context, d_activated);
    return d_activated;
  }
  PrepareGradient(layer.out, context, d_out);
  if (BackwardRecomputesActivated(layer, context)) {
    BackwardActivation(layer, context, d_out, /*recompute=*/true);
    ProjectInput(layer.out, context, d_activated);
    BackwardWeights(layer.out, context, d_activated, d_out);
    FinishWeights(layer.out, context);
  } else {
    BackwardWeights(layer.out, context, context[layer.activated], d_out);
    FinishWeights(layer.out, context);
    if (BackwardActivation(layer, context, d_out, /*recompute=*/false))
      return {};
  }
  PrepareGradient(layer.in, context, hidden);
  return hidden;
}

}  // namespace

void Forward(const MlpLayer& layer, LayerContext& context, const Tensor& out,
             const Tensor& addend) {
  ExpandAndActivate(layer, context);
  ForwardOutput(layer.out, context,
                {.a = context[layer.activated], .out = out, .addend = addend});
}

void RecomputeActivations(const MlpLayer& layer, LayerContext& context) {
  const bool activates = layer.out.weight->needs_gradient() &&
                         !BackwardRecomputesActivated(layer, context);
  if (context.work().recompute >= Recompute::kMlp) {
    return activates
               ? ExpandAndActivate(layer, context)
               : Forward(layer.in, context, InputToHidden(layer, context));
  }
  if (layer.in.weight->needs_gradient())
    PrepareInput(layer.in, context, context[layer.input]);
  if (activates) Activate(layer, context);
}

void Backward(const MlpLayer& layer, LayerContext& context, const Tensor& d_out,
              const Tensor& d_input) {
  const Tensor d_hidden = BackwardToHidden(layer, context, d_out);
  BackwardWeights(layer.in, context, context[layer.input], d_hidden);
  FinishWeights(layer.in, context);
  BackwardInput(layer.in, context, {.a = d_hidden, .out = d_input});
}

}  // namespace lockstep
