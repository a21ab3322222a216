#include "model/layers/mlp.h"

#include <algorithm>

namespace lockstep {

MlpLayer Declare(const MlpSpec& spec, Declarer& declarer) {
  const ModuleNames& names = declarer.names();
  MlpLayer layer =
      DeclareMlp(spec, {"mlp", names.mlp_in, names.mlp_out}, declarer);
  layer.input = DeclareInput(layer.in, TokenBuffer::Cost::kElementwise,
                             {.name = "mlp.input"}, declarer);
  return layer;
}

MlpLayer DeclareMlp(const MlpSpec& spec, const MlpNames& names,
                    Declarer& declarer) {
  constexpr TokenBuffer::Type kFp8 = TokenBuffer::Type::kFp8;
  MlpLayer layer{.spec = spec};
  layer.in = DeclareLinear(
      {.name = names.ours + "_in",
       .modules = declarer.Fused(
           names.in, std::vector(spec.is_gated() ? 2 : 1, spec.width)),
       .inputs = declarer.width(),
       .has_bias = spec.has_bias,
       .initializer = declarer.Normal()},
      declarer);
  layer.out = DeclareLinear(
      {.name = names.ours + "_out",
       .modules = {{declarer.Theirs(names.out), declarer.width()}},
       .inputs = spec.width,
       .has_bias = spec.has_bias,
       .initializer = declarer.ResidualNormal()},
      declarer);
  DeclareHiddenBuffers(layer, names.ours, {}, declarer);
  // A matmul writes these while it reads its own operand.
  layer.out.fp8_input_room = layer.in.fp8_gradient_room =
      declarer.Scratch({.name = names.ours + ".fp8_hidden",
                        .type = kFp8,
                        .cols = layer.in.weight->rows});
  // A norm writes it before the block is recomputed.
  layer.out.fp8_gradient_room =
      declarer.ForBackward({.name = names.ours + ".fp8_d_out",
                            .type = kFp8,
                            .cols = declarer.width()});
  return layer;
}

void DeclareHiddenBuffers(MlpLayer& layer, const std::string& name,
                          TokenBuffer::Rows rows, Declarer& declarer) {
  using enum TokenBuffer::Cost;
  const Parameter& in = *layer.in.weight;
  const Parameter& out = *layer.out.weight;
  layer.hidden = declarer.Saved(kMlpMatMul, {.name = name + ".hidden",
                                             .rows = rows,
                                             .cols = in.outputs(),
                                             .lora_cols = in.lora_cols});
  layer.activated =
      DeclareInput(layer.out, kFusedIntoBackward,
                   {.name = name + ".activated", .rows = rows}, declarer);
  layer.d_activated = declarer.ForBackward(
      {.name = name + ".d_activated",
       .rows = rows,
       .cols = out.cols,
       .lora_cols = std::max(in.lora_cols, out.lora_cols)});
}

}  // namespace lockstep
