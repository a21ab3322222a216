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

int OverrideOr(int own, int usual) { return own > 0 ? own : usual; }

int FirstBorrowerOf(const ModelShape& shape) {
  return shape.layers() - shape.borrowing_layers();
}

// The last block before `end` with the same window as `block`, or -1.
int LastAlikeBefore(const ModelShape& shape, int block, int end) {
  int other = end - 1;
  while (other >= 0 && shape.windows(other) != shape.windows(block)) --other;
  return other;
}

void SetSharing(const ModelShape& shape, int block, AttentionSpec& spec) {
  using enum AttentionSpec::Sharing;
  const int lender = LastAlikeBefore(shape, block, FirstBorrowerOf(shape));
  const int last = LastAlikeBefore(shape, block, shape.layers());
  if (block < lender || last == lender) return;
  spec.lender = lender;
  spec.sharing = block == last ? kBorrowsLast : kBorrows;
  if (block == lender) spec.sharing = kLends;
}

AttentionSpec AttentionOf(const ModelShape& shape, int block) {
  const bool is_global = shape.windows(block) == 0;
  AttentionSpec spec{
      .heads = shape.heads(),
      .key_value_heads =
          OverrideOr(is_global ? shape.global_key_value_heads() : 0,
                     shape.key_value_heads()),
      .head_size = OverrideOr(is_global ? shape.global_head_size() : 0,
                              shape.head_size()),
      .window = shape.windows(block),
      .scale = FactorIf(shape.has_attention_scale(), shape.attention_scale()),
      .rope = RopeOf(shape, block),
      .qk_norm = QkNormOf(shape),
      .norm = NormOf(shape),
      .qkv_bias = shape.qkv_bias(),
      .output_bias = shape.attention_output_bias(),
      .has_sinks = shape.attention_sinks(),
      .has_gate = shape.attention_gate(),
      .keys_are_values = is_global && shape.global_keys_are_values(),
      .norms_values = shape.value_norm()};
  SetSharing(shape, block, spec);
  return spec;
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
  const bool borrows = block >= FirstBorrowerOf(shape);
  const MlpSpec mlp{
      OverrideOr(borrows ? shape.borrowing_mlp_width() : 0, shape.mlp_width()),
      ActivationOf(shape), shape.mlp_bias()};
  if (!shape.has_experts() ||
      std::ranges::count(experts.dense_layers(), block) > 0)
    return mlp;
  ExpertsSpec spec{
      .count = experts.count(),
      .per_token = experts.per_token(),
      .normalizes_weights = experts.normalizes_weights(),
      .router_bias = experts.biases(),
      .expert = {experts.width(), ActivationOf(shape), experts.biases()}};
  if (experts.shared_width() > 0)
    spec.shared = MlpSpec{experts.shared_width(), ActivationOf(shape)};
  if (!experts.beside_mlp()) return spec;
  spec.has_scaled_router = true;
  return MlpAndExpertsSpec{mlp, spec, NormOf(shape)};
}

ResidualBranchSpec BranchOf(const ModelShape& shape, const LayerSpec& layer) {
  ResidualBranchSpec branch{
      .layer = layer,
      .scale = FactorIf(shape.has_branch_scale(), shape.branch_scale())};
  const bool reads_residual =
      std::holds_alternative<MlpAndExpertsSpec>(layer) ||
      std::holds_alternative<PerLayerInputSpec>(layer);
  if (!shape.no_norms_before() && !reads_residual)
    branch.norm_before = NormOf(shape);
  if (shape.norms_after()) branch.norm_after = NormOf(shape);
  return branch;
}

std::vector<ResidualBranchSpec> BlockOf(const ModelShape& shape, int block) {
  std::vector branches = {BranchOf(shape, TokenMixerOf(shape, block)),
                          BranchOf(shape, FeedForwardOf(shape, block))};
  if (const int64_t width = shape.per_layer_input_width(); width > 0)
    branches.push_back(BranchOf(
        shape, PerLayerInputSpec{Range{0, width}.Shifted(block * width)}));
  branches.back().has_scalar = shape.layer_scalars();
  return branches;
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
                        shape.has_padding_token() ? shape.padding_token() : -1,
                    .per_layer = {shape.layers(), shape.per_layer_input_width(),
                                  NormOf(shape)}},
      .final_norm = NormOf(shape),
      .head = {shape.tied_head(),
               FactorIf(shape.has_logit_scale(), shape.logit_scale()),
               static_cast<float>(shape.logit_cap())}};
  const auto add_rope = [&](const ModelShape::Rope& rope, int head_size) {
    model.ropes.push_back({rope, head_size - rope.unrotated()});
  };
  if (shape.has_rope())
    add_rope(shape.rope(),
             OverrideOr(shape.global_head_size(), shape.head_size()));
  if (shape.has_window_rope()) add_rope(shape.window_rope(), shape.head_size());
  for (int block = 0; block < shape.layers(); ++block)
    model.blocks.push_back(BlockOf(shape, block));
  return model;
}

std::set<int64_t> Architecture::HeadSizes() const {
  std::set<int64_t> sizes;
  for (const AttentionSpec& layer : All<AttentionSpec>())
    sizes.insert(layer.head_size);
  return sizes;
}

}  // namespace lockstep
