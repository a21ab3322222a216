#include "worker/engine/layers/gated_delta.h"

#include <algorithm>
#include <array>

#include "worker/engine/layers/norm.h"
#include "worker/engine/linear/linear.h"

namespace lockstep {
namespace {

// The part of the layer that looks across tokens. Each head's is its own.
struct DeltaCore {
  // Of queries and keys, and of values.
  std::array<ConvolutionForward, 2> convolutions;
  DeltaGatesForward gates;
  DeltaRuleForward rule;
};

struct DeltaCoreGradients {
  Tensor d_out;
  // Room, each like what it is the gradient of.
  std::array<Tensor, 2> d_convolved;
  Tensor d_log_decay;
  Tensor d_beta;
  // The results. The parameters' are added to, and absent if they are frozen.
  std::array<Tensor, 2> d_inputs;
  Tensor d_a;
  Tensor d_b;
  std::array<Tensor, 2> d_taps;
  Tensor d_a_log;
  Tensor d_dt_bias;
};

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
  const Tensor d_convolved = context[layer.d_convolved];
  const Tensor d_projected = context[layer.d_projected];
  const Tensor d_taps = context.Gradient(layer.convolution);
  return {
      .d_out = context[layer.d_attended],
      .d_convolved = {d_convolved.Cols(layer.qk), d_convolved.Cols(layer.v)},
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

void MakeRuleInputs(const DeltaCore& core, Stream& stream) {
  for (const ConvolutionForward& op : core.convolutions) stream.Run(op);
  stream.Run(core.gates);
}

void ForwardCore(const DeltaCore& core, Stream& stream) {
  MakeRuleInputs(core, stream);
  stream.Run(core.rule);
}

// The rule's inputs must be in place.
void BackwardCore(const DeltaCore& core, const DeltaCoreGradients& gradients,
                  Stream& stream) {
  const auto& [d_qk, d_v] = gradients.d_convolved;
  stream.Run(DeltaRuleBackward{.forward = core.rule,
                               .d_out = gradients.d_out,
                               .d_q = d_qk.Cols({0, d_qk.cols / 2}),
                               .d_k = d_qk.Cols({d_qk.cols / 2, d_qk.cols}),
                               .d_v = d_v,
                               .d_log_decay = gradients.d_log_decay,
                               .d_beta = gradients.d_beta,
                               .workspace = core.rule.workspace});
  stream.Run(DeltaGatesBackward{.forward = core.gates,
                                .d_log_decay = gradients.d_log_decay,
                                .d_beta = gradients.d_beta,
                                .d_a = gradients.d_a,
                                .d_b = gradients.d_b,
                                .d_a_log = gradients.d_a_log,
                                .d_dt_bias = gradients.d_dt_bias});
  for (size_t i = 0; i < core.convolutions.size(); ++i)
    stream.Run(ConvolutionBackward{.forward = core.convolutions[i],
                                   .d_out = gradients.d_convolved[i],
                                   .d_in = gradients.d_inputs[i],
                                   .d_weight = gradients.d_taps[i]});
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
  ForwardCore(CoreOf(layer, context), context.stream());
  NormalizeHeads(layer, context);
  GateHeads(layer, context);
  Forward(layer.out, context,
          {.a = context[layer.gated], .out = out, .addend = addend});
}

void RecomputeActivations(const GatedDeltaLayer& layer, LayerContext& context) {
  if (layer.in.weight->needs_gradient())
    PrepareInput(layer.in, context, context[layer.input]);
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
  BackwardCore(core, CoreGradientsOf(layer, context), context.stream());
  Backward(layer.in, context, context[layer.input],
           {.a = d_projected, .out = d_input});
}

void AddDeltaWorkspace(const ModelDescription& model, const Workload& work,
                       MemoryPlan& plan) {
  int64_t values = 0;
  for (const GatedDeltaSpec& spec :
       model.architecture.Distinct<GatedDeltaSpec>()) {
    const DeltaRuleShape shape{
        .tokens = work.micro_batch_size * work.sequence_length,
        .sequence_length = work.sequence_length,
        .key_heads = spec.key_heads,
        .value_heads = spec.value_heads,
        .key_size = spec.key_size,
        .value_size = spec.value_size};
    values = std::max({values, shape.ForwardWorkspace(),
                       plan.buckets.empty() ? 0 : shape.BackwardWorkspace()});
  }
  plan.delta_workspace =
      plan.Add(MemoryPart::kActivations, work.fp32(), 1, values);
}

}  // namespace lockstep
