#include "worker/engine/layers/attention.h"

#include <array>

#include "worker/engine/context/attend.h"
#include "worker/engine/layers/keys_and_values.h"
#include "worker/engine/layers/norm.h"
#include "worker/engine/linear/fusion.h"
#include "worker/engine/linear/linear.h"

namespace lockstep {
namespace {

std::array<std::pair<NormLayer, Range>, 2> HeadNormsOf(
    const AttentionLayer& layer) {
  return {{{layer.q_norm, layer.q}, {layer.k_norm, layer.k}}};
}

Tensor QueriesAndKeys(const AttentionLayer& layer,
                      const LayerContext& context) {
  return layer.q_norm.present()
             ? context[layer.normed_qk]
             : context[layer.projected].Cols({layer.q.begin, layer.k.end});
}

// Where some columns of `projected` are in those.
Range AmongQueriesAndKeys(const AttentionLayer& layer, Range cols) {
  return cols.Shifted(-layer.q.begin);
}

Tensor OwnKeysOf(const AttentionLayer& layer, const LayerContext& context) {
  return QueriesAndKeys(layer, context)
      .Cols(AmongQueriesAndKeys(layer, layer.k));
}

Tensor RopeTableOf(const AttentionLayer& layer, const LayerContext& context) {
  return layer.spec.rope < 0
             ? Tensor()
             : context.arena()
                   [context.arena().plan().rope_tables[layer.spec.rope]];
}

// They can if each norm is over just what RoPE turns.
bool NormsRotate(const AttentionLayer& layer, const LayerContext& context) {
  return context.work().fuses &&
         layer.spec.qk_norm == AttentionSpec::QkNorm::kEachHead &&
         RopeTableOf(layer, context).cols == layer.spec.head_size;
}

template <typename NormOp>
NormOp WithFusedRotation(const AttentionLayer& layer,
                         const LayerContext& context, NormOp op) {
  if (!NormsRotate(layer, context)) return op;
  op.positions = context.batch().rope_positions();
  op.rope_table = RopeTableOf(layer, context);
  return op;
}

void Rotate(const AttentionLayer& layer, LayerContext& context,
            const Tensor& qk, bool inverse) {
  const Tensor table = RopeTableOf(layer, context);
  if (!table.present() || NormsRotate(layer, context)) return;
  context.stream().Run(Rope{.x = qk,
                            .positions = context.batch().rope_positions(),
                            .table = table,
                            .inverse = inverse,
                            .unrotated = layer.spec.head_size - table.cols});
}

AttentionForward AttentionOf(const AttentionLayer& layer,
                             const LayerContext& context) {
  const Tensor qk = QueriesAndKeys(layer, context);
  const auto [k, v] =
      KeysAndValuesOf(layer, context, OwnKeysOf(layer, context));
  return {.q = qk.Cols(AmongQueriesAndKeys(layer, layer.q)),
          .k = k,
          .v = v,
          .positions = context.batch().positions,
          .sequence_length = context.batch().sequence_length,
          .head_size = layer.spec.head_size,
          .window = layer.spec.window,
          .out = context[layer.attended],
          .log_sum_exp = context[layer.log_sum_exp],
          .scale = layer.spec.scale.value_or(
              UsualAttentionScale(layer.spec.head_size))};
}

ApplySinks SinksOf(const AttentionLayer& layer, LayerContext& context) {
  return {context.Weight(layer.sinks), context[layer.attended],
          context[layer.log_sum_exp]};
}

void ApplyAttentionGate(const AttentionLayer& layer, LayerContext& context) {
  if (!layer.spec.has_gate) return;
  context.stream().Run(
      GateForward{.x = context[layer.attended],
                  .gate = context[layer.projected].Cols(layer.gate),
                  .out = context[layer.gated]});
}

void BackwardAttentionGate(const AttentionLayer& layer, LayerContext& context) {
  if (!layer.spec.has_gate) return;
  context.stream().Run(
      GateBackward{.x = context[layer.attended],
                   .gate = context[layer.projected].Cols(layer.gate),
                   .d_out = context[layer.d_attended],
                   .d_x = context[layer.d_attended],
                   .d_gate = context[layer.d_projected].Cols(layer.gate)});
}

}  // namespace

void Forward(const AttentionLayer& layer, LayerContext& context,
             const Tensor& out, const Tensor& addend) {
  Forward(layer.qkv, context,
          {.a = context[layer.input], .out = context[layer.projected]});
  for (const auto& [norm, cols] : HeadNormsOf(layer)) {
    if (!norm.present()) continue;
    Forward(
        norm, context,
        WithFusedRotation(layer, context,
                          NormForward{.x = context[layer.projected].Cols(cols),
                                      .out = context[layer.normed_qk].Cols(
                                          AmongQueriesAndKeys(layer, cols))}));
  }
  Rotate(layer, context, QueriesAndKeys(layer, context), /*inverse=*/false);
  FinishKeysAndValues(layer, context, OwnKeysOf(layer, context));
  AttentionForward op = AttentionOf(layer, context);
  if (context.cache() != nullptr) {
    context.cache()->Attend(layer, op, context.stream());
  } else {
    // Sinks and gates change the result afterwards.
    if (layer.sinks == nullptr && !layer.spec.has_gate)
      op.fp8 = FuseConversion(layer.out, context, Fp8Operand::kInput);
    Attend(op, context);
  }
  if (layer.sinks != nullptr) context.stream().Run(SinksOf(layer, context));
  ApplyAttentionGate(layer, context);
  Forward(layer.out, context,
          {.a = context[layer.gated], .out = out, .addend = addend});
}

void RecomputeActivations(const AttentionLayer& layer, LayerContext& context) {
  if (layer.qkv.weight->needs_gradient())
    PrepareInput(layer.qkv, context, context[layer.input]);
  if (!layer.out.weight->needs_gradient()) return;
  ApplyAttentionGate(layer, context);
  if (layer.spec.has_gate || !NeedsInputValues(layer.out, context))
    PrepareInput(layer.out, context, context[layer.gated]);
}

void Backward(const AttentionLayer& layer, LayerContext& context,
              const Tensor& d_out, const Tensor& d_input) {
  const Tensor d_projected = context[layer.d_projected];
  Backward(layer.out, context, context[layer.gated],
           {.a = d_out, .out = context[layer.d_attended]});
  BackwardAttentionGate(layer, context);
  if (const Tensor d_sinks = context.Gradient(layer.sinks); d_sinks.present())
    context.stream().Run(SinkGradient{SinksOf(layer, context),
                                      context[layer.d_attended], d_sinks});
  const auto [d_k, d_v] = KeyAndValueGradients(layer, context);
  Attend(AttentionBackward{.forward = AttentionOf(layer, context),
                           .d_out = context[layer.d_attended],
                           .d_q = d_projected.Cols(layer.q),
                           .d_k = d_k,
                           .d_v = d_v,
                           .workspace = context[layer.workspace]},
         context);
  BackwardSharing(layer, context);
  Rotate(layer, context, d_projected.Cols({layer.q.begin, layer.k.end}),
         /*inverse=*/true);
  for (const auto& [norm, cols] : HeadNormsOf(layer)) {
    if (!norm.present()) continue;
    Backward(
        norm, context,
        WithFusedRotation(layer, context,
                          NormBackward{.x = context[layer.projected].Cols(cols),
                                       .d_out = d_projected.Cols(cols),
                                       .d_x = d_projected.Cols(cols)}));
  }
  BackwardValueNorm(layer, context);
  Backward(layer.qkv, context, context[layer.input],
           {.a = d_projected, .out = d_input});
}

}  // namespace lockstep
