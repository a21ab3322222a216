#include "model/families/experts_config.h"
#include "model/families/llama_like.h"

namespace lockstep {
namespace {

void ReadMistral(const ConfigKeys& keys, ModelConfig& config) {
  ReadLlamaLike(
      keys, {.mlp_width = 14336, .max_positions = 131072, .key_value_heads = 8},
      config);
  for (int32_t& window : *config.shape.mutable_windows())
    window = ReadWindow(keys);
}

void ReadMixtral(const ConfigKeys& keys, ModelConfig& config) {
  v1::ModelShape& shape = config.shape;
  ReadLlamaLike(keys,
                {.mlp_width = 14336,
                 .max_positions = 131072,
                 .key_value_heads = 8,
                 .norm_epsilon = 1e-5},
                config, {.theta = 1e6});
  for (int32_t& window : *shape.mutable_windows())
    window = ReadWindow(keys, /*fallback=*/0);
  keys.RequireDefault("router_jitter_noise", 0);
  v1::ModelShape::Experts& experts =
      ReadExperts(keys, {.count = 8, .per_token = 2}, shape);
  experts.set_width(shape.mlp_width());
  experts.set_normalizes_weights(true);
}

}  // namespace

Family MistralFamily() {
  return {.model_type = "mistral",
          .architecture = "MistralForCausalLM",
          .read_config = ReadMistral,
          .modules = LlamaModules(),
          .wrapper_type = "mistral3",
          .wrapper_architecture = "Mistral3ForConditionalGeneration"};
}

Family MixtralFamily() {
  ModuleNames modules = LlamaModules();
  modules.router = "block_sparse_moe.gate";
  modules.experts_in = {"block_sparse_moe.experts.{}.w1",
                        "block_sparse_moe.experts.{}.w3"};
  modules.experts_out = "block_sparse_moe.experts.{}.w2";
  return {.model_type = "mixtral",
          .architecture = "MixtralForCausalLM",
          .read_config = ReadMixtral,
          .modules = modules};
}

}  // namespace lockstep
