#include "model/families/llama_like.h"

namespace lockstep {
namespace {

void ReadOlmoLayers(const ConfigKeys& keys, ModelConfig& config) {
  v1::ModelShape& shape = config.shape;
  ReadLlamaSizes(
      keys, {.vocab_size = 50304, .norm_epsilon = 1e-5, .padding_token = 1},
      config);
  ReadSwiGlu(keys, shape);
  ReadAttentionBiases(keys, shape);
  shape.set_qk_norm(true);
  shape.set_qk_norm_spans_heads(true);
  shape.set_norms_after(true);
  shape.set_no_norms_before(true);
}

void ReadOlmo2(const ConfigKeys& keys, ModelConfig& config) {
  ReadOlmoLayers(keys, config);
  ReadRope(keys, {}, config.shape);
}

void ReadOlmo3(const ConfigKeys& keys, ModelConfig& config) {
  constexpr double kTheta = 5e5;
  ReadOlmoLayers(keys, config);
  ReadLayerTypes(
      keys, keys.Integer("sliding_window", 4096),
      [](int layer) { return (layer + 1) % 4 != 0; }, config.shape);
  ReadRopeByLayerType(keys, {.theta = kTheta}, "rope_theta", kTheta,
                      config.shape);
}

ModuleNames OlmoModules() {
  ModuleNames modules = LlamaModules();
  modules.after_attention_norm = "post_attention_layernorm";
  modules.after_mlp_norm = "post_feedforward_layernorm";
  return modules;
}

}  // namespace

Family Olmo2Family() {
  return {.model_type = "olmo2",
          .architecture = "Olmo2ForCausalLM",
          .read_config = ReadOlmo2,
          .modules = OlmoModules()};
}

Family Olmo3Family() {
  return {.model_type = "olmo3",
          .architecture = "Olmo3ForCausalLM",
          .read_config = ReadOlmo3,
          .modules = OlmoModules()};
}

}  // namespace lockstep
