#include "model/layers/per_layer_inputs.h"

namespace lockstep {

PerLayerEmbedding DeclarePerLayerEmbedding(const EmbeddingSpec& embedding,
                                           Declarer& declarer) {
  const PerLayerEmbeddingSpec& spec = embedding.per_layer;
  const int64_t all_widths = spec.blocks * spec.width;
  Initializer initializer = declarer.Normal();
  initializer.zero_row = embedding.padding_token;
  PerLayerEmbedding layer{.spec = spec};
  declarer.inventory().NextStage();
  layer.table = declarer.inventory().Add(
      {.name = "per_layer_tokens.weight",
       .role = ParameterRole::kTable,
       .cols = all_widths,
       .has_row_for_each_token = true,
       .initializer = initializer},
      {{declarer.Theirs(kPerLayerTokensModule), embedding.vocab_size}});
  layer.projection = DeclareLinear(
      {.name = "per_layer_projection",
       .modules = {{declarer.Theirs("per_layer_model_projection"), all_widths}},
       .inputs = declarer.width(),
       .initializer = declarer.Normal(),
       .takes_fp8 = false},
      declarer);
  // Dividing its input by √width is multiplying its epsilon by the width.
  NormSpec norm = spec.norm;
  norm.epsilon *= static_cast<double>(declarer.width());
  layer.norm =
      DeclareNorm(norm, "per_layer_norm",
                  {declarer.Theirs("per_layer_projection_norm"), spec.width},
                  spec.blocks, TokenBuffer::Cost::kCannotRecompute, declarer);
  const int64_t lora_cols = layer.projection.weight->lora_cols;
  layer.embedded = declarer.ForWholePass({.name = "per_layer.embedded",
                                          .cols = declarer.width(),
                                          .lora_cols = lora_cols});
  layer.inputs = declarer.ForWholePass(
      {.name = "per_layer.inputs", .cols = all_widths, .lora_cols = lora_cols});
  layer.term = declarer.Scratch({.name = "per_layer.term", .cols = all_widths});
  return layer;
}

// Its matrices are small, and it reads the residual with no norm, so FP8 would
// gain little and lose much.
PerLayerInputLayer Declare(const PerLayerInputSpec& spec, Declarer& declarer) {
  using enum TokenBuffer::Cost;
  const int64_t width = spec.columns.size();
  PerLayerInputLayer layer{.spec = spec};
  layer.gate = DeclareLinear(
      {.name = "per_layer_gate",
       .modules = {{declarer.Theirs("per_layer_input_gate"), width}},
       .inputs = declarer.width(),
       .initializer = declarer.Normal(),
       .takes_fp8 = false},
      declarer);
  layer.out = DeclareLinear(
      {.name = "per_layer_out",
       .modules = {{declarer.Theirs("per_layer_projection"), declarer.width()}},
       .inputs = width,
       .initializer = declarer.ResidualNormal(),
       .takes_fp8 = false},
      declarer);
  layer.input = DeclareInput(layer.gate, kElementwise,
                             {.name = "per_layer.input"}, declarer);
  layer.hidden =
      declarer.Saved(kMlpMatMul, {.name = "per_layer.hidden",
                                  .cols = 2 * width,
                                  .lora_cols = layer.gate.weight->lora_cols});
  layer.activated = DeclareInput(layer.out, kElementwise,
                                 {.name = "per_layer.activated"}, declarer);
  layer.d_activated =
      declarer.ForBackward({.name = "per_layer.d_activated", .cols = width});
  return layer;
}

}  // namespace lockstep
