#include "worker/engine/layers/embedding.h"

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
}

void Backward(const EmbeddingLayer& layer, LayerContext& context,
              const Tensor& d_out) {
  ScaleEmbeddings(layer, context, d_out);
  EmbeddingBackward op{.tokens = context.batch().tokens,
                       .positions = context.batch().positions,
                       .d_out = d_out,
                       .d_token_table = context.Gradient(layer.tokens),
                       .d_position_table = context.Gradient(layer.positions),
                       .padding_token = layer.spec.padding_token};
  if (layer.tokens->overlays.empty()) return context.stream().Run(op);
  // Of a frozen table, only some tokens' rows train.
  for (const Overlay& tokens : layer.tokens->overlays) {
    op.d_token_table = context.Gradient(tokens.parameter);
    op.first_token = static_cast<int32_t>(tokens.rows.begin);
    context.stream().Run(op);
    op.d_position_table = {};
  }
}

}  // namespace lockstep
