#include <cmath>

#include "model/families/llama_like.h"

namespace lockstep {
namespace {

void ReadGemma3(const ConfigKeys& keys, ModelConfig& config) {
  v1::ModelShape& shape = config.shape;
  ReadLlamaSizes(keys,
                 {.vocab_size = 262208,
                  .mlp_width = 9216,
                  .max_positions = 131072,
                  .key_value_heads = 4,
                  .head_size = 256,
                  .width = 2304,
                  .layers = 26,
                  .heads = 8,
                  .tied_head = true,
                  .padding_token = 0},
                 config);
  ReadAttentionBiases(keys, shape);
  keys.RequireDefault("hidden_activation", "gelu_pytorch_tanh");
  keys.RequireDefault("use_bidirectional_attention", false);
  for (const char* cap : {"final_logit_softcapping", "attn_logit_softcapping"})
    keys.RequireDefault(cap, nullptr);
  shape.set_activation(v1::ModelShape::ACTIVATION_GEGLU);
  const int period = keys.Integer("sliding_window_pattern", 6);
  ReadLayerTypes(
      keys, keys.Integer("sliding_window", 4096),
      [&](int layer) { return (layer + 1) % period != 0; }, shape);
  ReadRopeByLayerType(keys, {.theta = 1e6}, "rope_local_base_freq", 1e4, shape);
  shape.set_qk_norm(true);
  shape.set_norms_after(true);
  shape.set_offset_gains(true);
  shape.set_embedding_scale(std::sqrt(shape.width()));
  shape.set_attention_scale(
      1 / std::sqrt(keys.Positive("query_pre_attn_scalar", 256)));
}

}  // namespace

Family Gemma3Family() {
  ModuleNames modules = LlamaModules();
  modules.after_attention_norm = "post_attention_layernorm";
  modules.mlp_norm = "pre_feedforward_layernorm";
  modules.after_mlp_norm = "post_feedforward_layernorm";
  return {.model_type = "gemma3_text",
          .architecture = "Gemma3ForCausalLM",
          .read_config = ReadGemma3,
          .modules = modules,
          .wrapper_type = "gemma3",
          .wrapper_architecture = "Gemma3ForConditionalGeneration"};
}

}  // namespace lockstep
