// Qwen3.5 and Qwen3.6, which have the same model types.
#include "model/families/experts_config.h"
#include "model/families/llama_like.h"

namespace lockstep {
namespace {

void ReadLinearLayers(const ConfigKeys& keys, v1::ModelShape& shape) {
  const Json& types = keys["layer_types"];
  const bool listed = !types.is_null();
  const char* key = listed ? "layer_types" : "full_attention_interval";
  if (listed && (!types.is_array() || std::ssize(types) != shape.layers()))
    return keys.Refuse(key, "it must have one entry for each layer");
  const int period = listed ? 1 : keys.Integer(key, 4);
  for (int layer = 0; layer < shape.layers(); ++layer) {
    if (listed ? types[layer] == "linear_attention"
               : (layer + 1) % period != 0) {
      shape.mutable_gated_delta()->add_layers(layer);
    } else if (listed && types[layer] != "full_attention") {
      keys.Refuse(key,
                  "this family has only full_attention and linear_attention");
    }
  }
  if (shape.gated_delta().layers_size() == shape.layers())
    keys.Refuse(key, "Lockstep needs at least one layer of full attention");
}

void ReadGatedDelta(const ConfigKeys& keys, v1::ModelShape::GatedDelta& delta) {
  // What the kernels take.
  constexpr int kMostHeads = 1024;
  constexpr int kLargestHead = 256;
  constexpr int kMostTaps = 8;
  delta.set_key_heads(keys.Integer("linear_num_key_heads", 16, 1, kMostHeads));
  delta.set_value_heads(
      keys.Integer("linear_num_value_heads", 32, 1, kMostHeads));
  if (delta.value_heads() % delta.key_heads() != 0)
    keys.Refuse(
        "linear_num_value_heads",
        fmt::format("it must be a multiple of \"linear_num_key_heads\", {}",
                    delta.key_heads()));
  delta.set_key_size(keys.Integer("linear_key_head_dim", 128, 1, kLargestHead));
  delta.set_value_size(
      keys.Integer("linear_value_head_dim", 128, 1, kLargestHead));
  delta.set_convolution_taps(
      keys.Integer("linear_conv_kernel_dim", 4, 2, kMostTaps));
  if (keys["output_gate_type"] != "swish")
    keys.RequireDefault("output_gate_type", "silu");
}

// For text, all sections of its multimodal RoPE have the same positions.
void ReadQwen35Layers(const ConfigKeys& keys, LlamaDefaults defaults,
                      ModelConfig& config) {
  v1::ModelShape& shape = config.shape;
  defaults.vocab_size = 248320;
  defaults.max_positions = 32768;
  defaults.heads = 16;
  defaults.head_size = 256;
  ReadLlamaLike(keys, defaults, config, {.rotated_fraction = 0.25});
  ReadAttentionBiases(keys, shape);
  keys.RequireDefault("attn_output_gate", true);
  keys.RequireDefault("use_sliding_window", false);
  shape.set_attention_gate(true);
  shape.set_qk_norm(true);
  shape.set_offset_gains(true);
  ReadGatedDelta(keys, *shape.mutable_gated_delta());
  ReadLinearLayers(keys, shape);
}

void ReadQwen35(const ConfigKeys& keys, ModelConfig& config) {
  ReadQwen35Layers(keys, {.mlp_width = 12288, .key_value_heads = 4}, config);
}

void ReadQwen35Moe(const ConfigKeys& keys, ModelConfig& config) {
  ReadQwen35Layers(keys, {.key_value_heads = 2, .width = 2048, .layers = 40},
                   config);
  keys.RequireDefault("mlp_only_layers", Json::array());
  keys.RequireDefault("decoder_sparse_step", 1);
  keys.RequireDefault("norm_topk_prob", true);
  v1::ModelShape::Experts& experts = ReadExperts(
      keys, {.count = 256, .per_token = 8, .shared_width = 512}, config.shape);
  experts.set_width(keys.Integer("moe_intermediate_size", 512));
  experts.set_normalizes_weights(true);
}

ModuleNames Qwen35Modules() {
  ModuleNames modules = LlamaModules();
  modules.gated_delta = {
      .in = {"linear_attn.in_proj_qkv", "linear_attn.in_proj_z",
             "linear_attn.in_proj_b", "linear_attn.in_proj_a"},
      .convolution = "linear_attn.conv1d",
      .a_log = "linear_attn.A_log",
      .dt_bias = "linear_attn.dt_bias",
      .norm = "linear_attn.norm",
      .out = "linear_attn.out_proj"};
  return modules;
}

}  // namespace

Family Qwen35Family() {
  return {.model_type = "qwen3_5_text",
          .architecture = "Qwen3_5ForCausalLM",
          .read_config = ReadQwen35,
          .modules = Qwen35Modules(),
          .wrapper_type = "qwen3_5",
          .wrapper_architecture = "Qwen3_5ForConditionalGeneration"};
}

Family Qwen35MoeFamily() {
  ModuleNames modules = Qwen35Modules();
  modules.router = "mlp.gate";
  modules.experts_in = {"mlp.experts.gate_up_proj"};
  modules.experts_out = "mlp.experts.down_proj";
  modules.experts_form = Module::Form::kStackedExperts;
  modules.shared_expert_in = {"mlp.shared_expert.gate_proj",
                              "mlp.shared_expert.up_proj"};
  modules.shared_expert_out = "mlp.shared_expert.down_proj";
  modules.shared_expert_gate = "mlp.shared_expert_gate";
  return {.model_type = "qwen3_5_moe_text",
          .architecture = "Qwen3_5MoeForCausalLM",
          .read_config = ReadQwen35Moe,
          .modules = modules,
          .wrapper_type = "qwen3_5_moe",
          .wrapper_architecture = "Qwen3_5MoeForConditionalGeneration"};
}

}  // namespace lockstep
