#include "model/layers/mlp_and_experts.h"

namespace lockstep {

MlpAndExpertsLayer Declare(const MlpAndExpertsSpec& spec, Declarer& declarer) {
  using enum TokenBuffer::Cost;
  const ModuleNames& names = declarer.names();
  const int64_t width = declarer.width();
  const auto norm = [&](const char* ours, const std::string& theirs,
                        TokenBuffer::Cost cost,
                        Module::Form form = Module::Form::kModule) {
    declarer.inventory().NextStage();
    return DeclareNorm(spec.norm, ours, {declarer.Theirs(theirs), width, form},
                       /*groups=*/1, cost, declarer);
  };
  MlpAndExpertsLayer layer;
  layer.before_mlp = norm("mlp_norm", names.mlp_norm, kWholeBlock);
  layer.mlp = DeclareMlp(
      spec.mlp, {.ours = "dense_mlp", .in = names.mlp_in, .out = names.mlp_out},
      declarer);
  layer.mlp.input = DeclareInput(layer.mlp.in, kElementwise,
                                 {.name = "dense_mlp.input"}, declarer);
  layer.after_mlp = norm("after_dense_mlp_norm", "post_feedforward_layernorm_1",
                         kCannotRecompute);
  layer.before_router =
      norm("router_norm", "router.scale", kWholeBlock, Module::Form::kTensor);
  layer.before_experts =
      norm("experts_norm", "pre_feedforward_layernorm_2", kWholeBlock);
  layer.experts = Declare(spec.experts, declarer);
  layer.after_experts = norm("after_experts_norm",
                             "post_feedforward_layernorm_2", kCannotRecompute);
  const auto saved = [&](const char* name, TokenBuffer::Cost cost) {
    return declarer.Saved(cost, {.name = name, .cols = width});
  };
  layer.input = saved("mlp_and_experts.input", kElementwise);
  layer.mlp_result = saved("dense_mlp.result", kMlpMatMul);
  layer.experts_result = saved("experts.result", kMlpMatMul);
  layer.part = declarer.Scratch({.name = "mlp_and_experts.part",
                                 .cols = width,
                                 .lora_cols = layer.mlp.out.weight->lora_cols});
  layer.d_part_input = declarer.ForBackward(
      {.name = "mlp_and_experts.d_part_input", .cols = width});
  return layer;
}

}  // namespace lockstep
