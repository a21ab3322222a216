#include "model/layers/linear.h"

namespace lockstep {

LinearLayer DeclareLinear(const LinearSpec& spec, Declarer& declarer) {
  declarer.inventory().NextStage();
  LinearLayer layer{.weight = declarer.inventory().Add(
                        {.name = declarer.Ours(spec.name + ".weight"),
                         .cols = spec.inputs,
                         .experts = spec.experts,
                         .is_multiplied = true,
                         .is_router = spec.is_router,
                         .initializer = spec.initializer},
                        spec.modules)};
  if (layer.weight->lora_cols > 0)
    layer.dropout = declarer.inventory().dropout();
  if (spec.has_bias)
    layer.bias = DeclareBias(spec.name, spec.modules, spec.experts, declarer);
  if (spec.experts > 0 || spec.is_router || !spec.takes_fp8) return layer;
  layer.fp8_index = declarer.NextFp8Index();
  const TokenBuffer input{.name = spec.name + ".fp8_input",
                          .type = TokenBuffer::Type::kFp8,
                          .cols = spec.inputs};
  layer.fp8_input = layer.weight->storage == Storage::kTrainable
                        ? declarer.Saved(TokenBuffer::Cost::kElementwise, input)
                        : declarer.Scratch(input);
  return layer;
}

const Parameter* DeclareBias(const std::string& layer,
                             const std::vector<Module>& modules,
                             int64_t experts, Declarer& declarer) {
  return declarer.inventory().Add({.name = declarer.Ours(layer + ".bias"),
                                   .role = ParameterRole::kBias,
                                   .experts = experts},
                                  modules);
}

BufferId DeclareInput(const LinearLayer& layer, TokenBuffer::Cost cost,
                      TokenBuffer buffer, Declarer& declarer) {
  const Parameter& weight = *layer.weight;
  buffer.cols = weight.cols;
  buffer.lora_cols = weight.lora_cols;
  buffer.has_fp8_copy =
      layer.fp8_index >= 0 && weight.storage == Storage::kTrainable;
  return weight.needs_gradient() ? declarer.Saved(cost, std::move(buffer))
                                 : declarer.Scratch(std::move(buffer));
}

}  // namespace lockstep
