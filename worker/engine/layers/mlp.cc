#include "worker/engine/layers/mlp.h"

#include <utility>

#include "worker/engine/layers/layer_kinds.h"
#include "worker/engine/layers/linear.h"

namespace lockstep {
namespace {

bool FusesGelu(const MlpLayer& layer, const Pass& pass) {
  return pass.work().fuses && pass.work().keeps_mlp_activations() &&
         !pass.IsInFp8(layer.in) &&
         ActivationOf(pass.shape()) == Activation::kGeluTanh;
}

// Whether SwiGLU, or its gradient, can go straight to `reader` in FP8.
bool FusesSwiGlu(const LinearLayer& reader, const Pass& pass) {
  return pass.work().fuses && ReadsOnlyCodes(reader, pass) &&
         ActivationOf(pass.shape()) == Activation::kSwiGlu;
}

bool BackwardRemakesActivated(const MlpLayer& layer, const Pass& pass) {
  return !pass.work().keeps_mlp_activations() &&
         NeedsInputValues(layer.out, pass);
}

void Expand(const MlpLayer& layer, Pass& pass) {
  MatMul op{.a = pass[layer.input], .out = pass[layer.hidden]};
  if (FusesGelu(layer, pass)) {
    op.epilogue = MatMul::Epilogue::kGelu;
    op.aux = std::exchange(op.out, pass[layer.activated]);
  }
  Forward(layer.in, pass, op);
}

void Activate(const MlpLayer& layer, Pass& pass) {
  const Tensor hidden = pass[layer.hidden];
  if (FusesSwiGlu(layer.out, pass))
    return QuantizeInput(
        layer.out, pass,
        {.source = QuantizeFp8::Source::kSwiGlu, .in = hidden});
  if (!FusesGelu(layer, pass))
    pass.stream().Run(ActivationForward{ActivationOf(pass.shape()), hidden,
                                        pass[layer.activated]});
  PrepareInput(layer.out, pass, pass[layer.activated]);
}

// Goes back through the second linear layer and the activation. Returns the
// gradient of `hidden`, prepared for the first.
Tensor BackwardToHidden(const MlpLayer& layer, Pass& pass,
                        const Tensor& d_out) {
  const Tensor hidden = pass[layer.hidden];
  const Tensor d_activated = pass[layer.d_activated];
  MatMul to_activated{.a = d_out, .out = d_activated};
  ActivationBackward to_hidden{.kind = ActivationOf(pass.shape()),
                               .in = hidden,
                               .d_out = d_activated,
                               .d_in = hidden};
  if (FusesGelu(layer, pass)) {
    to_activated.epilogue = MatMul::Epilogue::kGeluGradient;
    to_activated.aux = hidden;
    Backward(layer.out, pass, pass[layer.activated], to_activated);
    PrepareGradient(layer.in, pass, d_activated);
    return d_activated;
  }
  if (BackwardRemakesActivated(layer, pass)) {
    PrepareGradient(layer.out, pass, d_out);
    BackwardInput(layer.out, pass, to_activated);
    to_hidden.out = d_activated;
    pass.stream().Run(to_hidden);
    ProjectInput(layer.out, pass, to_hidden.out);
    BackwardWeights(layer.out, pass, to_hidden.out, d_out);
    FinishWeights(layer.out, pass);
  } else {
    Backward(layer.out, pass, pass[layer.activated], to_activated);
    if (FusesSwiGlu(layer.in, pass)) {
      QuantizeGradient(layer.in, pass,
                       {.source = QuantizeFp8::Source::kSwiGluGradient,
                        .in = hidden,
                        .d_out = d_activated});
      return {};
    }
    pass.stream().Run(to_hidden);
  }
  PrepareGradient(layer.in, pass, hidden);
  return hidden;
}

}  // namespace

void Forward(const MlpLayer& layer, Pass& pass, const Tensor& out,
             const Tensor& addend) {
  Expand(layer, pass);
  Activate(layer, pass);
  ForwardOutput(layer.out, pass,
                {.a = pass[layer.activated], .out = out, .addend = addend});
}

void Remake(const MlpLayer& layer, Pass& pass) {
  if (pass.work().recompute >= Recompute::kMlp) {
    Expand(layer, pass);
  } else if (layer.in.weight->needs_gradient()) {
    PrepareInput(layer.in, pass, pass[layer.input]);
  }
  if (layer.out.weight->needs_gradient() &&
      !BackwardRemakesActivated(layer, pass))
    Activate(layer, pass);
}

void Backward(const MlpLayer& layer, Pass& pass, const Tensor& d_out,
              const Tensor& d_input) {
  const Tensor d_hidden = BackwardToHidden(layer, pass, d_out);
  BackwardWeights(layer.in, pass, pass[layer.input], d_hidden);
  FinishWeights(layer.in, pass);
  BackwardInput(layer.in, pass, {.a = d_hidden, .out = d_input});
}

}  // namespace lockstep
