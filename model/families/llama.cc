#include "model/families/llama_like.h"

namespace lockstep {
namespace {

void ReadLlama(const ConfigKeys& keys, ModelConfig& config) {
  ReadLlamaLike(keys, {}, config);
  ReadAttentionBiases(keys, config.shape);
  config.shape.set_mlp_bias(keys.Flag("mlp_bias", false));
}

}  // namespace

Family LlamaFamily() {
  return {.model_type = "llama",
          .architecture = "LlamaForCausalLM",
          .read_config = ReadLlama,
          .modules = LlamaModules()};
}

}  // namespace lockstep
