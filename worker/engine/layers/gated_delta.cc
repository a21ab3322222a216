#include "worker/engine/layers/gated_delta.h"

#include <algorithm>

#include "plan/head_split.h"
#include "worker/engine/context/split_delta.h"
#include "worker/engine/layers/norm.h"
#include "worker/engine/linear/linear.h"

namespace lockstep {
namespace {

// The convolution's weights or their gradients, with a row for each channel.
Tensor TapsOf(const GatedDeltaLayer& layer, const Tensor& vector,
              Range channels) {
  return Tensor::Dense(vector.data, vector.dtype, layer.v.end,
                       layer.spec.convolution_taps)
      .Rows(channels);
}

DeltaCore CoreOf(const GatedDeltaLayer& layer, LayerContext& context) {
  const GatedDeltaSpec& spec = layer.spec;
  const Tensor projected = context[layer.projected];
  const Tensor convolved = context[layer.convolved];
  const Tensor& positions = context.batch().positions;
  const KeyValueCache::RecurrentState cached =
      context.cache() != nullptr ? context.cache()->StateOf(layer)
                                 : KeyValueCache::RecurrentState();
  const auto convolution = [&](Range channels, int64_t normalized) {
    return ConvolutionForward{
        .in = projected.Cols(channels),
        .weight = TapsOf(layer, context.Weight(layer.convolution), channels),
        .positions = positions,
        .head_size = normalized,
        .out = convolved.Cols(channels),
        .tail = cached.tail.Cols(channels)};
  };
  return {
      .convolutions = {convolution(layer.qk, spec.key_size),
                       convolution(layer.v, 0)},
      .gates = {.a = projected.Cols(layer.a),
                .b = projected.Cols(layer.b),
                .a_log = context.Weight(layer.a_log),
                .dt_bias = context.Weight(layer.dt_bias),
                .log_decay = context[layer.log_decay],
                .beta = context[layer.beta]},
      .rule = {.q = convolved.Cols({0, spec.key_width()}),
               .k = convolved.Cols({spec.key_width(), layer.qk.end}),
               .v = convolved.Cols(layer.v),
               .log_decay = context[layer.log_decay],
               .beta = context[layer.beta],
               .positions = positions,
               .sequence_length = context.batch().sequence_length,
               .key_size = spec.key_size,
               .scale = UsualAttentionScale(spec.key_size),
               .out = context[layer.attended],
               .state = cached.state,
               .workspace =
                   context.arena()[context.arena().plan().delta_workspace]}};
}

DeltaCoreGradients CoreGradientsOf(const GatedDeltaLayer& layer,
                                   LayerContext& context) {
  const Tensor d_projected = context[layer.d_projected];
  const Tensor d_taps = context.Gradient(layer.convolution);
  return {.d_out = context[layer.d_attended],
          .d_convolved = context[layer.d_convolved],
          .d_log_decay = context[layer.d_log_decay],
          .d_beta = context[layer.d_beta],
          .d_inputs = {d_projected.Cols(layer.qk), d_projected.Cols(layer.v)},
          .d_a = d_projected.Cols(layer.a),
          .d_b = d_projected.Cols(layer.b),
          .d_taps = {TapsOf(layer, d_taps, layer.qk),
                     TapsOf(layer, d_taps, layer.v)},
          .d_a_log = context.Gradient(layer.a_log),
          .d_dt_bias = context.Gradient(layer.dt_bias)};
}

void NormalizeHeads(const GatedDeltaLayer& layer, LayerContext& context) {
  Forward(layer.norm, context,
          {.x = context[layer.attended], .out = context[layer.normed]});
}

void GateHeads(const GatedDeltaLayer& layer, LayerContext& context) {
  context.stream().Run(
      GateForward{.kind = GateKind::kSilu,
                  .x = context[layer.normed],
                  .gate = context[layer.projected].Cols(layer.z),
                  .out = context[layer.gated]});
}

}  // namespace

void Forward(const GatedDeltaLayer& layer, LayerContext& context,
             const Tensor& out, const Tensor& addend) {
  Forward(layer.in, context,
          {.a = context[layer.input], .out = context[layer.projected]});
  if (context.work().splits_sequences()) {
    ForwardSplitCore(layer.spec, CoreOf(layer, context), context);
  } else {
    ForwardCore(CoreOf(layer, context), context.stream());
  }
  NormalizeHeads(layer, context);
  GateHeads(layer, context);
  Forward(layer.out, context,
          {.a = context[layer.gated], .out = out, .addend = addend});
}

void RecomputeActivations(const GatedDeltaLayer& layer, LayerContext& context) {
  if (layer.in.weight->needs_gradient())
    PrepareInput(layer.in, context, context[layer.input]);
  if (!context.work().splits_sequences())
    MakeRuleInputs(CoreOf(layer, context), context.stream());
  NormalizeHeads(layer, context);
  if (!layer.out.weight->needs_gradient()) return;
  GateHeads(layer, context);
  PrepareInput(layer.out, context, context[layer.gated]);
}

void Backward(const GatedDeltaLayer& layer, LayerContext& context,
              const Tensor& d_out, const Tensor& d_input) {
  const Tensor d_heads = context[layer.d_attended];
  const Tensor d_projected = context[layer.d_projected];
  Backward(layer.out, context, context[layer.gated],
           {.a = d_out, .out = d_heads});
  context.stream().Run(
      GateBackward{.kind = GateKind::kSilu,
                   .x = context[layer.normed],
                   .gate = context[layer.projected].Cols(layer.z),
                   .d_out = d_heads,
                   .d_x = d_heads,
                   .d_gate = d_projected.Cols(layer.z)});
  Backward(layer.norm, context,
           {.x = context[layer.attended], .d_out = d_heads, .d_x = d_heads});
  const DeltaCore core = CoreOf(layer, context);
  const DeltaCoreGradients gradients = CoreGradientsOf(layer, context);
  if (context.work().splits_sequences()) {
    BackwardSplitCore(layer.spec, core, gradients, context);
  } else {
    BackwardCore(core, gradients, context.stream());
  }
  Backward(layer.in, context, context[layer.input],
           {.a = d_projected, .out = d_input});
}

void AddDeltaWorkspace(const ModelDescription& model, const Workload& work,
                       MemoryPlan& plan) {
  int64_t values = 0;
  for (const GatedDeltaSpec& spec :
       model.architecture.Distinct<GatedDeltaSpec>()) {
    const HeadSplit split = HeadSplit::ForDelta(spec, work);
    const int64_t length = work.sequence_length * work.context_parallel;
    const DeltaRuleShape shape{.tokens = work.micro_batch_size * length,
                               .sequence_length = length,
                               .key_heads = split.key_heads_of_part(),
                               .value_heads = split.heads_of_part(),
                               .key_size = spec.key_size,
                               .value_size = spec.value_size};
    values = std::max({values, shape.ForwardWorkspace(),
                       plan.buckets.empty() ? 0 : shape.BackwardWorkspace()});
  }
  plan.delta_workspace =
      plan.Add(MemoryPart::kActivations, work.fp32(), 1, values);
}

}  // namespace lockstep
