#include "worker/engine/layers/norm.h"

#include "worker/engine/layers/layer_kinds.h"

namespace lockstep {

void Forward(const NormLayer& layer, Pass& pass, NormForward op) {
  op.kind = NormKindOf(pass.shape());
  op.epsilon = pass.shape().norm_epsilon();
  op.weight = pass.Weight(layer.gain);
  op.bias = pass.Weight(layer.bias);
  op.weight_offset = pass.shape().offset_gains() ? 1 : 0;
  op.stats = pass[layer.stats];
  pass.stream().Run(op);
}

void Backward(const NormLayer& layer, Pass& pass, NormBackward op) {
  op.kind = NormKindOf(pass.shape());
  op.weight = pass.Weight(layer.gain);
  op.weight_offset = pass.shape().offset_gains() ? 1 : 0;
  op.stats = pass[layer.stats];
  op.d_weight = pass.Gradient(layer.gain);
  op.d_bias = pass.Gradient(layer.bias);
  pass.stream().Run(op);
}

}  // namespace lockstep
