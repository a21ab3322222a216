#include "model/layer_spec.h"

namespace lockstep {
namespace {

using v1::ModelShape;

std::optional<float> FactorIf(bool present, double factor) {
  return present ? std::optional(static_cast<float>(factor)) : std::nullopt;
}

NormSpec NormOf(const ModelShape& shape) {
  return {.is_layer_norm = shape.norm() == ModelShape::NORM_LAYER,
          .epsilon = shape.norm_epsilon(),
          .gain_offset = shape.offset_gains() ? 1.0F : 0.0F};
}

int RopeOf(const ModelShape& shape, int block) {
  if (!shape.has_rope() ||
      std::ranges::count(shape.layers_without_rope(), block) > 0)
    return -1;
  return shape.has_window_rope() && shape.windows(block) > 0 ? 1 : 0;
}

AttentionSpec::QkNorm QkNormOf(const ModelShape& shape) {
  using enum AttentionSpec::QkNorm;
  if (!shape.qk_norm()) return kNone;
  return shape.qk_norm_spans_heads() ? kAllHeads : kEachHead;
}

AttentionSpec AttentionOf(const ModelShape& shape, int block) {
  return {
      .heads = shape.heads(),
      .key_value_heads = shape.key_value_heads(),
      .head_size = shape.head_size(),
      .window = shape.windows(block),
      .scale = FactorIf(shape.has_attention_scale(), shape.attention_scale()),
      .rope = RopeOf(shape, block),
      .qk_norm = QkNormOf(shape),
      .norm = NormOf(shape),
      .qkv_bias = shape.qkv_bias(),
      .output_bias = shape.attention_output_bias(),
      .has_sinks = shape.attention_sinks(),
      .has_gate = shape.attention_gate()};
}

LayerSpec TokenMixerOf(const ModelShape& shape, int block) {
  const ModelShape::GatedDelta& delta = shape.gated_delta();
  if (std::ranges::count(delta.layers(), block) == 0)
    return AttentionOf(shape, block);
  return GatedDeltaSpec{.key_heads = delta.key_heads(),
                        .value_heads = delta.value_heads(),
                        .key_size = delta.key_size(),
                        .value_size = delta.value_size(),
                        .convolution_taps = delta.convolution_taps(),
                        .norm = {.epsilon = shape.norm_epsilon()}};
}

MlpSpec::Function ActivationOf(const ModelShape& shape) {
  using enum MlpSpec::Function;
  switch (shape.activation()) {
    case ModelShape::ACTIVATION_GELU_ERF:
      return kGeluErf;
    case ModelShape::ACTIVATION_SWIGLU:
      return kSwiGlu;
    case ModelShape::ACTIVATION_GEGLU:
      return kGeGlu;
    case ModelShape::ACTIVATION_CLAMPED_SWIGLU:
      return kClampedSwiGlu;
    default:
      return kGeluTanh;
  }
}

LayerSpec FeedForwardOf(const ModelShape& shape, int block) {
  const ModelShape::Experts& experts = shape.experts();
  if (!shape.has_experts() ||
      std::ranges::count(experts.dense_layers(), block) > 0)
    return MlpSpec{shape.mlp_width(), ActivationOf(shape), shape.mlp_bias()};
  ExpertsSpec spec{
      .count = experts.count(),
      .per_token = experts.per_token(),
      .normalizes_weights = experts.normalizes_weights(),
      .router_bias = experts.biases(),
      .expert = {experts.width(), ActivationOf(shape), experts.biases()}};
  if (experts.shared_width() > 0)
    spec.shared = MlpSpec{experts.shared_width(), ActivationOf(shape)};
  return spec;
}

ResidualBranchSpec BranchOf(const ModelShape& shape, const LayerSpec& layer) {
  ResidualBranchSpec branch{
      .layer = layer,
      .scale = FactorIf(shape.has_branch_scale(), shape.branch_scale())};
  if (!shape.no_norms_before()) branch.norm_before = NormOf(shape);
  if (shape.norms_after()) branch.norm_after = NormOf(shape);
  return branch;
}

}  // namespace

Architecture Architecture::Of(const ModelShape& shape) {
  Architecture model{
      .width = shape.width(),
      .embedding = {.vocab_size = shape.vocab_size(),
                    .learned_positions =
                        shape.has_rope() ? 0 : shape.max_positions(),
                    .scale = FactorIf(shape.has_embedding_scale(),
                                      shape.embedding_scale()),
                    .padding_token =
                        shape.has_padding_token() ? shape.padding_token() : -1},
      .final_norm = NormOf(shape),
      .head = {shape.tied_head(),
               FactorIf(shape.has_logit_scale(), shape.logit_scale())}};
  const auto add_rope = [&](const ModelShape::Rope& rope) {
    model.ropes.push_back({rope, shape.head_size() - rope.unrotated()});
  };
  if (shape.has_rope()) add_rope(shape.rope());
  if (shape.has_window_rope()) add_rope(shape.window_rope());
  for (int block = 0; block < shape.layers(); ++block)
    model.blocks.push_back({BranchOf(shape, TokenMixerOf(shape, block)),
                            BranchOf(shape, FeedForwardOf(shape, block))});
  return model;
}

}  // namespace lockstep
