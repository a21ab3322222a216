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

}  // namespace

Family MistralFamily() {
  return {.model_type = "mistral",
          .architecture = "MistralForCausalLM",
          .read_config = ReadMistral,
          .modules = LlamaModules(),
          .wrapper_type = "mistral3",
          .wrapper_architecture = "Mistral3ForConditionalGeneration"};
}

}  // namespace lockstep
