#include "model/families/llama_like.h"

namespace lockstep {
namespace {

constexpr LlamaDefaults kQwenDefaults{.vocab_size = 151936,
                                      .mlp_width = 22016,
                                      .max_positions = 32768,
                                      .key_value_heads = 32};

void ReadQwenWindows(const ConfigKeys& keys, v1::ModelShape& shape) {
  const int window =
      keys.Flag("use_sliding_window", false) ? ReadWindow(keys) : 0;
  const int first_layer = keys.Integer("max_window_layers", 28, 0);
  ReadLayerTypes(
      keys, window, [&](int layer) { return layer >= first_layer; }, shape);
}

void ReadQwen2(const ConfigKeys& keys, ModelConfig& config) {
  ReadLlamaLike(keys, kQwenDefaults, config);
  ReadQwenWindows(keys, config.shape);
  config.shape.set_qkv_bias(true);
}

void ReadQwen3(const ConfigKeys& keys, ModelConfig& config) {
  LlamaDefaults defaults = kQwenDefaults;
  defaults.head_size = 128;
  ReadLlamaLike(keys, defaults, config);
  ReadQwenWindows(keys, config.shape);
  ReadAttentionBiases(keys, config.shape);
  config.shape.set_qk_norm(true);
}

}  // namespace

Family Qwen2Family() {
  return {.model_type = "qwen2",
          .architecture = "Qwen2ForCausalLM",
          .read_config = ReadQwen2,
          .modules = LlamaModules()};
}

Family Qwen3Family() {
  return {.model_type = "qwen3",
          .architecture = "Qwen3ForCausalLM",
          .read_config = ReadQwen3,
          .modules = LlamaModules()};
}

}  // namespace lockstep
