#include "model/families/experts_config.h"
#include "model/families/llama_like.h"

namespace lockstep {
namespace {

// A config that says nothing of scaling means the published model's.
void ReadGptOssRope(const ConfigKeys& keys, v1::ModelShape& shape) {
  const RopeRules rules{.theta = keys.Positive("rope_theta", 150000)};
  if (!keys["rope_scaling"].empty() || !keys["rope_parameters"].is_null())
    return ReadRope(keys, rules, shape);
  const Json published = {{"rope_scaling",
                           {{"rope_type", "yarn"},
                            {"factor", 32},
                            {"truncate", false},
                            {"original_max_position_embeddings", 4096}}}};
  absl::Status status;
  ReadRope(ConfigKeys(published, status), rules, shape);
  if (!status.ok()) keys.Refuse("rope_theta", "YaRN needs it to be above 1");
}

void ReadGptOss(const ConfigKeys& keys, ModelConfig& config) {
  v1::ModelShape& shape = config.shape;
  ReadLlamaSizes(keys,
                 {.vocab_size = 201088,
                  .mlp_width = 2880,
                  .max_positions = 131072,
                  .key_value_heads = 8,
                  .head_size = 64,
                  .width = 2880,
                  .layers = 36,
                  .heads = 64,
                  .norm_epsilon = 1e-5},
                 config);
  ReadGptOssRope(keys, shape);
  shape.set_qkv_bias(keys.Flag("attention_bias", true));
  shape.set_attention_output_bias(shape.qkv_bias());
  shape.set_attention_sinks(true);
  ReadLayerTypes(
      keys, ReadWindow(keys, 128), [](int layer) { return layer % 2 == 0; },
      shape);
  keys.RequireDefault("swiglu_alpha", 1.702);
  keys.RequireDefault("swiglu_limit", 7);
  shape.set_activation(v1::ModelShape::ACTIVATION_CLAMPED_SWIGLU);
  v1::ModelShape::Experts& experts =
      ReadExperts(keys, {.count = 128, .per_token = 4}, shape);
  experts.set_width(shape.mlp_width());
  experts.set_normalizes_weights(true);
  experts.set_biases(true);
}

}  // namespace

Family GptOssFamily() {
  ModuleNames modules = LlamaModules();
  modules.sinks = "self_attn.sinks";
  modules.router = "mlp.router";
  modules.experts_in = {"mlp.experts.gate_up_proj"};
  modules.experts_out = "mlp.experts.down_proj";
  modules.experts_form = Module::Form::kFusedExperts;
  return {.model_type = "gpt_oss",
          .architecture = "GptOssForCausalLM",
          .read_config = ReadGptOss,
          .modules = modules};
}

}  // namespace lockstep
