#include "worker/engine/layers/per_layer_inputs.h"

#include <cmath>
#include <numbers>

#include "worker/engine/layers/embedding.h"
#include "worker/engine/layers/norm.h"
#include "worker/engine/linear/linear.h"

namespace lockstep {
namespace {

float TableScaleOf(const PerLayerEmbedding& layer) {
  return std::sqrt(static_cast<float>(layer.spec.width));
}

void ProjectEmbedded(const PerLayerEmbedding& layer, LayerContext& context) {
  Forward(layer.projection, context,
          {.a = context[layer.embedded], .out = context[layer.term]});
}

void AverageTerms(const Tensor& sum, LayerContext& context) {
  context.stream().Run(Convert{
      .in = sum, .out = sum, .scale = 1 / std::numbers::sqrt2_v<float>});
}

Tensor InputsOfBlock(const PerLayerInputLayer& layer,
                     const LayerContext& context) {
  return context[context.model().embedding.per_layer.inputs].Cols(
      layer.spec.columns);
}

// Of `hidden`: 0 for the gate's half, and 1 for the inputs'.
Tensor HalfOfHidden(const PerLayerInputLayer& layer,
                    const LayerContext& context, int half) {
  return context[layer.hidden].Cols(
      EvenPart(2 * layer.spec.columns.size(), 2, half));
}

void FillHidden(const PerLayerInputLayer& layer, LayerContext& context) {
  Forward(layer.gate, context,
          {.a = context[layer.input], .out = HalfOfHidden(layer, context, 0)});
  context.stream().Run(
      Convert{InputsOfBlock(layer, context), HalfOfHidden(layer, context, 1)});
}

void GateInputs(const PerLayerInputLayer& layer, LayerContext& context) {
  context.stream().Run(ActivationForward{
      Activation::kGeGlu, context[layer.hidden], context[layer.activated]});
  PrepareInput(layer.out, context, context[layer.activated]);
}

}  // namespace

void Forward(const PerLayerEmbedding& layer, LayerContext& context,
             const Tensor& embedded) {
  const Tensor inputs = context[layer.inputs];
  const Tensor term = context[layer.term];
  context.stream().Run(Convert{embedded, context[layer.embedded]});
  ProjectEmbedded(layer, context);
  Forward(layer.norm, context, {.x = term, .out = inputs});
  context.stream().Run(
      EmbeddingForward{.tokens = context.batch().tokens,
                       .positions = context.batch().positions,
                       .token_table = context.Weight(layer.table),
                       .out = term});
  context.stream().Run(Convert{term, inputs, inputs, TableScaleOf(layer)});
  AverageTerms(inputs, context);
}

void Backward(const PerLayerEmbedding& layer, LayerContext& context,
              const Tensor& d_embedded) {
  const Tensor d_inputs = context[layer.inputs];
  const Tensor term = context[layer.term];
  AverageTerms(d_inputs, context);
  if (layer.table->needs_gradient()) {
    context.stream().Run(
        Convert{.in = d_inputs, .out = term, .scale = TableScaleOf(layer)});
    BackwardLookup(*layer.table, context, {.d_out = term});
  }
  if (!layer.ProjectionTrains() && !d_embedded.present()) return;
  // One small matmul spares keeping a second buffer as wide as all blocks'.
  ProjectEmbedded(layer, context);
  Backward(layer.norm, context,
           {.x = term, .d_out = d_inputs, .d_x = d_inputs});
  const Tensor d_share = context[context.model().d_normed];
  Backward(layer.projection, context, context[layer.embedded],
           {.a = d_inputs, .out = d_share});
  if (d_embedded.present())
    context.stream().Run(Convert{d_share, d_embedded, d_embedded});
}

void Forward(const PerLayerInputLayer& layer, LayerContext& context,
             const Tensor& out, const Tensor& addend) {
  FillHidden(layer, context);
  GateInputs(layer, context);
  ForwardOutput(layer.out, context,
                {.a = context[layer.activated], .out = out, .addend = addend});
}

void RecomputeActivations(const PerLayerInputLayer& layer,
                          LayerContext& context) {
  if (context.work().recompute >= Recompute::kMlp) {
    FillHidden(layer, context);
  } else {
    PrepareInput(layer.gate, context, context[layer.input]);
  }
  if (layer.out.weight->needs_gradient()) GateInputs(layer, context);
}

void Backward(const PerLayerInputLayer& layer, LayerContext& context,
              const Tensor& d_out, const Tensor& d_input) {
  const Tensor hidden = context[layer.hidden];
  Backward(layer.out, context, context[layer.activated],
           {.a = d_out, .out = context[layer.d_activated]});
  context.stream().Run(ActivationBackward{Activation::kGeGlu, hidden,
                                          context[layer.d_activated], hidden});
  // First, since the gate's adapter takes these columns for its own.
  context.stream().Run(
      Convert{HalfOfHidden(layer, context, 1), InputsOfBlock(layer, context)});
  Backward(layer.gate, context, context[layer.input],
           {.a = HalfOfHidden(layer, context, 0), .out = d_input});
}

}  // namespace lockstep
