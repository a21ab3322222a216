#include "model/layers/mlp.h"

#include <algorithm>

namespace lockstep {

MlpLayer Declare(const MlpSpec& spec, Declarer& declarer) {
  constexpr TokenBuffer::Type kFp8 = TokenBuffer::Type::kFp8;
  const ModuleNames& names = declarer.names();
  MlpLayer layer{.spec = spec};
  layer.in = DeclareLinear(
      {.name = "mlp_in",
       .modules = declarer.Fused(
           names.mlp_in, std::vector(spec.is_gated() ? 2 : 1, spec.width)),
       .inputs = declarer.width(),
       .has_bias = spec.has_bias,
       .initializer = declarer.Normal()},
      declarer);
  layer.out = DeclareLinear(
      {.name = "mlp_out",
       .modules = {{declarer.Theirs(names.mlp_out), declarer.width()}},
       .inputs = spec.width,
       .has_bias = spec.has_bias,
       .initializer = declarer.ResidualNormal()},
      declarer);
  layer.input = DeclareInput(layer.in, TokenBuffer::Cost::kElementwise,
                             {.name = "mlp.input"}, declarer);
  DeclareHiddenBuffers(layer, {}, declarer);
  // A matmul writes these while it reads its own operand.
  layer.out.fp8_input_room = layer.in.fp8_gradient_room = declarer.Scratch(
      {.name = "mlp.fp8_hidden", .type = kFp8, .cols = layer.in.weight->rows});
  // A norm writes it before the block is recomputed.
  layer.out.fp8_gradient_room = declarer.ForBackward(
      {.name = "mlp.fp8_d_out", .type = kFp8, .cols = declarer.width()});
  return layer;
}

void DeclareHiddenBuffers(MlpLayer& layer, TokenBuffer::Rows rows,
                          Declarer& declarer) {
  using enum TokenBuffer::Cost;
  const Parameter& in = *layer.in.weight;
  const Parameter& out = *layer.out.weight;
  layer.hidden = declarer.Saved(kMlpMatMul, {.name = "mlp.hidden",
                                             .rows = rows,
                                             .cols = in.outputs(),
                                             .lora_cols = in.lora_cols});
  layer.activated =
      DeclareInput(layer.out, kFusedIntoBackward,
                   {.name = "mlp.activated", .rows = rows}, declarer);
  layer.d_activated = declarer.ForBackward(
      {.name = "mlp.d_activated",
       .rows = rows,
       .cols = out.cols,
       .lora_cols = std::max(in.lora_cols, out.lora_cols)});
}

}  // namespace lockstep
