#include "worker/engine/layers/embedding.h"

#include "worker/engine/layers/per_layer_inputs.h"

namespace lockstep {
namespace {

void ScaleEmbeddings(const EmbeddingLayer& layer, LayerContext& context,
                     const Tensor& rows) {
  if (const auto scale = layer.spec.scale)
    context.stream().Run(Convert{.in = rows, .out = rows, .scale = *scale});
}

}  // namespace

void Forward(const EmbeddingLayer& layer, LayerContext& context,
             const Tensor& out) {
  context.stream().Run(
      EmbeddingForward{.tokens = context.batch().tokens,
                       .positions = context.batch().positions,
                       .token_table = context.Weight(layer.tokens),
                       .position_table = context.Weight(layer.positions),
                       .out = out});
  ScaleEmbeddings(layer, context, out);
  if (layer.per_layer.present()) Forward(layer.per_layer, context, out);
}

void Backward(const EmbeddingLayer& layer, LayerContext& context,
              const Tensor& d_out) {
  if (layer.per_layer.present())
    Backward(layer.per_layer, context, layer.TablesTrain() ? d_out : Tensor());
  if (!layer.TablesTrain()) return;
  ScaleEmbeddings(layer, context, d_out);
  BackwardLookup(
      *layer.tokens, context,
      {.d_out = d_out, .d_position_table = context.Gradient(layer.positions)});
}

void BackwardLookup(const Parameter& table, LayerContext& context,
                    EmbeddingBackward op) {
  op.tokens = context.batch().tokens;
  op.positions = context.batch().positions;
  op.d_token_table = context.Gradient(&table);
  op.padding_token = context.model().embedding.spec.padding_token;
  if (table.overlays.empty()) return context.stream().Run(op);
  // Of a frozen table, only some tokens' rows train.
  for (const Overlay& tokens : table.overlays) {
    op.d_token_table = context.Gradient(tokens.parameter);
    op.first_token = static_cast<int32_t>(tokens.rows.begin);
    context.stream().Run(op);
    op.d_position_table = {};
  }
}

}  // namespace lockstep
