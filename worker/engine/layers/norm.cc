#include "worker/engine/layers/norm.h"

#include "worker/engine/layers/layer_kinds.h"

namespace lockstep {

void Forward(const NormLayer& layer, LayerContext& context, NormForward op) {
  op.kind = NormKindOf(layer.spec);
  op.epsilon = layer.spec.epsilon;
  op.weight = context.Weight(layer.gain);
  op.bias = context.Weight(layer.bias);
  op.weight_offset = layer.spec.gain_offset;
  op.stats = context[layer.stats];
  context.stream().Run(op);
}

void Backward(const NormLayer& layer, LayerContext& context, NormBackward op) {
  op.kind = NormKindOf(layer.spec);
  op.weight = context.Weight(layer.gain);
  op.weight_offset = layer.spec.gain_offset;
  op.stats = context[layer.stats];
  op.d_weight = context.Gradient(layer.gain);
  op.d_bias = context.Gradient(layer.bias);
  context.stream().Run(op);
}

}  // namespace lockstep
