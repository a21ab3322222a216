#include "model/families/llama_like.h"

namespace lockstep {
namespace {

void ReadGranite(const ConfigKeys& keys, ModelConfig& config) {
  v1::ModelShape& shape = config.shape;
  ReadLlamaLike(keys, {}, config);
  ReadAttentionBiases(keys, shape);
  shape.set_mlp_bias(keys.Flag("mlp_bias", false));
  shape.set_embedding_scale(keys.Positive("embedding_multiplier", 1));
  shape.set_branch_scale(keys.Positive("residual_multiplier", 1));
  shape.set_attention_scale(keys.Positive("attention_multiplier", 1));
  shape.set_logit_scale(1 / keys.Positive("logits_scaling", 1));
}

}  // namespace

Family GraniteFamily() {
  return {.model_type = "granite",
          .architecture = "GraniteForCausalLM",
          .read_config = ReadGranite,
          .modules = LlamaModules()};
}

}  // namespace lockstep
