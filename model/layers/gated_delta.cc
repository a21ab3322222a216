#include "model/layers/gated_delta.h"

namespace lockstep {
namespace {

void DeclareDeltaVectors(GatedDeltaLayer& layer, Declarer& declarer) {
  const GatedDeltaNames& names = declarer.names().gated_delta;
  const GatedDeltaSpec& spec = layer.spec;
  const auto add = [&](const char* name, const Initializer& initializer,
                       const Module& module) {
    return declarer.inventory().Add({.name = declarer.Ours(name),
                                     .role = ParameterRole::kGain,
                                     .initializer = initializer},
                                    {module});
  };
  declarer.inventory().NextStage();
  layer.convolution =
      add("delta_convolution.weight", declarer.Normal(),
          {.name = declarer.Theirs(names.convolution),
           .outputs = layer.v.end * spec.convolution_taps,
           .vector_shape = {layer.v.end, 1, spec.convolution_taps}});
  layer.a_log = add(
      "delta_decay.a_log", {Initializer::Kind::kLogOfUniform, 16},
      {declarer.Theirs(names.a_log), spec.value_heads, Module::Form::kTensor});
  layer.dt_bias = add("delta_decay.dt_bias", {.scale = 1},
                      {declarer.Theirs(names.dt_bias), spec.value_heads,
                       Module::Form::kTensor});
  layer.norm = DeclareNorm(
      spec.norm, "delta_norm", {declarer.Theirs(names.norm), spec.value_size},
      spec.value_heads, TokenBuffer::Cost::kElementwise, declarer);
}

// No block has attention too, so the large ones take the names of its buffers,
// and with them its memory.
void DeclareDeltaBuffers(GatedDeltaLayer& layer, Declarer& declarer) {
  using enum TokenBuffer::Cost;
  const int64_t values = layer.v.size();
  const auto by_head = [&](const char* name) {
    return TokenBuffer{.name = name,
                       .type = TokenBuffer::Type::kFp32,
                       .cols = layer.spec.value_heads,
                       .needs_whole_sequences = true};
  };
  layer.input = DeclareInput(layer.in, kElementwise,
                             {.name = "attention.input"}, declarer);
  layer.projected = declarer.Saved(
      kWholeBlock, {.name = "attention.projected", .cols = layer.a.end});
  layer.convolved =
      declarer.Saved(kElementwise, {.name = "attention.normed_qk",
                                    .cols = layer.v.end,
                                    .needs_whole_sequences = true});
  layer.log_decay = declarer.Saved(kElementwise, by_head("delta.log_decay"));
  layer.beta = declarer.Saved(kElementwise, by_head("delta.beta"));
  layer.attended = declarer.Saved(
      kWholeBlock, {.name = "attention.attended", .cols = values});
  layer.normed =
      declarer.Saved(kElementwise, {.name = "delta.normed", .cols = values});
  layer.gated = DeclareInput(layer.out, kElementwise,
                             {.name = "attention.gated"}, declarer);
  layer.d_attended =
      declarer.ForBackward({.name = "attention.d_attended",
                            .cols = values,
                            .phases = TokenBuffer::kMixerBackward});
  layer.d_log_decay = declarer.ForBackward(by_head("delta.d_log_decay"));
  layer.d_beta = declarer.ForBackward(by_head("delta.d_beta"));
  layer.d_convolved =
      declarer.ForBackward({.name = "attention.workspace",
                            .cols = layer.v.end,
                            .phases = TokenBuffer::kMixerBackward,
                            .needs_whole_sequences = true});
  layer.d_projected = declarer.ForBackward(
      {.name = "attention.d_projected",
       .cols = layer.a.end,
       .lora_cols = layer.in.weight->lora_cols,
       .phases = TokenBuffer::kMixerBackward | TokenBuffer::kInputBackward});
}

}  // namespace

GatedDeltaLayer Declare(const GatedDeltaSpec& spec, Declarer& declarer) {
  const GatedDeltaNames& names = declarer.names().gated_delta;
  const int64_t values = spec.value_width();
  const int64_t heads = spec.value_heads;
  int64_t end = 0;
  const auto next = [&](int64_t cols) {
    end += cols;
    return Range{end - cols, end};
  };
  GatedDeltaLayer layer{.spec = spec,
                        .qk = next(2 * spec.key_width()),
                        .v = next(values),
                        .z = next(values),
                        .b = next(heads),
                        .a = next(heads)};
  layer.in = DeclareLinear(
      {.name = "delta_in",
       .modules = declarer.Fused(names.in, {layer.v.end, values, heads, heads}),
       .inputs = declarer.width(),
       .initializer = declarer.Normal()},
      declarer);
  DeclareDeltaVectors(layer, declarer);
  layer.out = DeclareLinear(
      {.name = "delta_out",
       .modules = {{declarer.Theirs(names.out), declarer.width()}},
       .inputs = values,
       .initializer = declarer.ResidualNormal()},
      declarer);
  DeclareDeltaBuffers(layer, declarer);
  return layer;
}

}  // namespace lockstep
