#include <algorithm>

#include "model/families/experts_config.h"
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

void ReadQwenDenseLayers(const ConfigKeys& keys, v1::ModelShape& shape) {
  const Json& listed = keys["mlp_only_layers"];
  if (!listed.is_null() &&
      (!listed.is_array() ||
       !std::ranges::all_of(listed, &Json::is_number_integer)))
    return keys.Refuse("mlp_only_layers", "it must list layers' numbers");
  const int period = keys.Integer("decoder_sparse_step", 1);
  for (int layer = 0; layer < shape.layers(); ++layer) {
    if ((layer + 1) % period != 0 ||
        std::count(listed.begin(), listed.end(), layer) > 0)
      shape.mutable_experts()->add_dense_layers(layer);
  }
}

void ReadQwen3Moe(const ConfigKeys& keys, ModelConfig& config) {
  v1::ModelShape& shape = config.shape;
  ReadLlamaLike(keys,
                {.vocab_size = 151936,
                 .mlp_width = 6144,
                 .max_positions = 32768,
                 .key_value_heads = 4,
                 .width = 2048,
                 .layers = 24},
                config);
  ReadAttentionBiases(keys, shape);
  shape.set_qk_norm(true);
  // Unlike Qwen3's, all its layers slide or none does.
  for (int32_t& window : *shape.mutable_windows())
    window = keys.Flag("use_sliding_window", false) ? ReadWindow(keys) : 0;
  v1::ModelShape::Experts& experts =
      ReadExperts(keys, {.count = 128, .per_token = 8}, shape);
  experts.set_width(keys.Integer("moe_intermediate_size", 768));
  experts.set_normalizes_weights(keys.Flag("norm_topk_prob", false));
  ReadQwenDenseLayers(keys, shape);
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

Family Qwen3MoeFamily() {
  ModuleNames modules = LlamaModules();
  modules.router = "mlp.gate";
  modules.experts_in = {"mlp.experts.{}.gate_proj", "mlp.experts.{}.up_proj"};
  modules.experts_out = "mlp.experts.{}.down_proj";
  return {.model_type = "qwen3_moe",
          .architecture = "Qwen3MoeForCausalLM",
          .read_config = ReadQwen3Moe,
          .modules = modules};
}

}  // namespace lockstep
