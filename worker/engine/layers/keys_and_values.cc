#include "worker/engine/layers/keys_and_values.h"

namespace lockstep {
namespace {

KeysAndValues HalvesOf(const Tensor& both) {
  return {both.Cols({0, both.cols / 2}), both.Cols({both.cols / 2, both.cols})};
}

Tensor OwnValuesOf(const AttentionLayer& layer, const LayerContext& context) {
  return layer.spec.norms_values ? context[layer.normed_v]
                                 : context[layer.projected].Cols(layer.v);
}

// With an offset of 1, this makes a norm that has no weight.
Tensor ZeroWeight(const AttentionLayer& layer, LayerContext& context) {
  context.stream().Run(Zero{context[layer.zero_weight]});
  return context[layer.zero_weight];
}

}  // namespace

KeysAndValues KeysAndValuesOf(const AttentionLayer& layer,
                              const LayerContext& context,
                              const Tensor& own_keys) {
  if (layer.spec.borrows()) return HalvesOf(context[layer.lent]);
  return {own_keys, OwnValuesOf(layer, context)};
}

void FinishKeysAndValues(const AttentionLayer& layer, LayerContext& context,
                         const Tensor& own_keys) {
  if (layer.normed_v.present())
    context.stream().Run(
        NormForward{.epsilon = layer.spec.norm.epsilon,
                    .x = context[layer.projected].Cols(layer.v),
                    .weight = ZeroWeight(layer, context),
                    .out = context[layer.normed_v],
                    .stats = context[layer.v_stats],
                    .weight_offset = 1});
  if (layer.spec.sharing != AttentionSpec::Sharing::kLends) return;
  const KeysAndValues lent = HalvesOf(context[layer.lent]);
  context.stream().Run(Convert{own_keys, lent.k});
  context.stream().Run(Convert{OwnValuesOf(layer, context), lent.v});
}

KeysAndValues KeyAndValueGradients(const AttentionLayer& layer,
                                   const LayerContext& context) {
  const Tensor d_projected = context[layer.d_projected];
  if (layer.spec.borrows()) return HalvesOf(context[layer.d_unprojected]);
  return {d_projected.Cols(layer.k), layer.spec.keys_are_values
                                         ? context[layer.d_unprojected]
                                         : d_projected.Cols(layer.v)};
}

void BackwardSharing(const AttentionLayer& layer, LayerContext& context) {
  using enum AttentionSpec::Sharing;
  const Tensor d_lent = context[layer.d_lent];
  if (layer.spec.borrows()) {
    // Backward starts the sum. Forward cannot, since recomputation repeats it.
    context.stream().Run(Convert{
        .in = context[layer.d_unprojected],
        .out = d_lent,
        .addend = layer.spec.sharing == kBorrowsLast ? Tensor() : d_lent});
  } else if (layer.spec.sharing == kLends) {
    const KeysAndValues own = KeyAndValueGradients(layer, context);
    context.stream().Run(Convert{HalvesOf(d_lent).k, own.k, own.k});
    context.stream().Run(Convert{HalvesOf(d_lent).v, own.v, own.v});
  }
}

void BackwardValueNorm(const AttentionLayer& layer, LayerContext& context) {
  if (layer.spec.borrows()) return;
  const auto [d_k, d_v] = KeyAndValueGradients(layer, context);
  if (layer.normed_v.present())
    context.stream().Run(
        NormBackward{.x = context[layer.projected].Cols(layer.v),
                     .weight = ZeroWeight(layer, context),
                     .stats = context[layer.v_stats],
                     .d_out = d_v,
                     .d_x = d_v,
                     .weight_offset = 1});
  if (layer.spec.keys_are_values) context.stream().Run(Convert{d_v, d_k, d_k});
}

}  // namespace lockstep
