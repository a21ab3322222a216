#include "worker/engine/layers/mlp.h"

#include "worker/engine/layers/layer_kinds.h"
#include "worker/engine/layers/linear.h"

namespace lockstep {

void Forward(const MlpLayer& layer, Pass& pass, const Tensor& out) {
  Forward(layer.in, pass, pass[layer.input], pass[layer.hidden]);
  const bool keeps_activated =
      pass.work().keeps_mlp_activations() && layer.out.weight->needs_gradient();
  if (!out.present() && !keeps_activated) return;
  const Tensor activated = pass[layer.activated];
  pass.stream().Run(ActivationForward{ActivationOf(pass.shape()),
                                      pass[layer.hidden], activated});
  out.present() ? Forward(layer.out, pass, activated, out)
                : ProjectInput(layer.out, pass, activated);
}

void Backward(const MlpLayer& layer, Pass& pass, const Tensor& d_out,
              const Tensor& d_input) {
  const Tensor hidden = pass[layer.hidden];
  const Tensor d_activated = pass[layer.d_activated];
  const bool remakes_activated = !pass.work().keeps_mlp_activations() &&
                                 layer.out.weight->needs_gradient();
  const Tensor activated =
      remakes_activated ? d_activated : pass[layer.activated];
  ProjectGradient(layer.out, pass, d_out);
  BackwardInput(layer.out, pass, d_out, d_activated);
  pass.stream().Run(
      ActivationBackward{.kind = ActivationOf(pass.shape()),
                         .in = hidden,
                         .d_out = d_activated,
                         .d_in = hidden,
                         .out = remakes_activated ? activated : Tensor()});
  if (remakes_activated) ProjectInput(layer.out, pass, activated);
  BackwardWeights(layer.out, pass, activated, d_out);
  FinishWeights(layer.out, pass);
  Backward(layer.in, pass, pass[layer.input], hidden, d_input);
}

}  // namespace lockstep
