#include <algorithm>
#include <cmath>

#include "absl/strings/numbers.h"
#include "model/families/experts_config.h"
#include "model/families/llama_like.h"

namespace lockstep {
namespace {

// A layer's heads, as "per_layer_config" may set them.
struct LayerHeads {
  bool operator==(const LayerHeads&) const = default;

  int size = 0;
  int key_value_heads = 0;
};

std::vector<LayerHeads> ReadPerLayerConfig(const ConfigKeys& keys,
                                           const LayerHeads& usual,
                                           int layers) {
  constexpr const char* kKey = "per_layer_config";
  std::vector<LayerHeads> all(layers, usual);
  if (!keys[kKey].is_null() && !keys[kKey].is_object())
    keys.Refuse(kKey, "it must be an object");
  for (const auto& [name, settings] : keys[kKey].items()) {
    int layer = 0;
    if (!absl::SimpleAtoi(name, &layer) || layer < 0 || layer >= layers ||
        !settings.is_object()) {
      keys.Refuse(kKey, "it must map layers' indexes to objects");
      break;
    }
    const ConfigKeys own = keys.Child(kKey).Child(name);
    for (const auto& [key, value] : settings.items()) {
      if (key != "head_dim" && key != "num_key_value_heads")
        own.Refuse(key,
                   "in \"per_layer_config\" Lockstep supports only "
                   "\"head_dim\" and \"num_key_value_heads\"");
    }
    all[layer] = {own.Integer("head_dim", usual.size),
                  own.Integer("num_key_value_heads", usual.key_value_heads)};
  }
  return all;
}

// Published configs have two keys for them. transformers saves those as
// "per_layer_config", which wins.
void ReadGlobalHeads(const ConfigKeys& keys, v1::ModelShape& shape) {
  const LayerHeads usual{shape.head_size(), shape.key_value_heads()};
  const bool is_by_layer = !keys["per_layer_config"].is_null() ||
                           keys.IsExplicitNull("per_layer_config");
  LayerHeads global = usual;
  if (is_by_layer) {
    const auto all = ReadPerLayerConfig(keys, usual, shape.layers());
    global = all.back();
    for (int layer = 0; layer < shape.layers(); ++layer) {
      if (all[layer] != (shape.windows(layer) > 0 ? usual : global))
        keys.Refuse("per_layer_config",
                    "Lockstep needs it to set all full_attention layers alike, "
                    "and no others");
    }
  } else {
    global.size = keys.Integer("global_head_dim", 512);
    if (shape.global_keys_are_values())
      global.key_value_heads =
          keys.Integer("num_global_key_value_heads", usual.key_value_heads);
  }
  if (global.size % 2 != 0 || int64_t{shape.heads()} * global.size > kMaxSize)
    keys.Refuse(is_by_layer ? "per_layer_config" : "global_head_dim",
                fmt::format("a head's size must be even, and the heads at most "
                            "{} wide in all",
                            kMaxSize));
  if (shape.heads() % global.key_value_heads != 0)
    keys.Refuse(
        is_by_layer ? "per_layer_config" : "num_global_key_value_heads",
        fmt::format("the key heads must divide \"num_attention_heads\", {}",
                    shape.heads()));
  shape.set_global_head_size(global.size);
  shape.set_global_key_value_heads(global.key_value_heads);
}

// Proportional RoPE spreads its frequencies over the whole head, and then
// leaves the slowest pairs still.
v1::ModelShape::Rope ReadGemma4Rope(const ConfigKeys& own, int head_size) {
  constexpr const char* kShareKey = "partial_rotary_factor";
  v1::ModelShape::Rope rope;
  rope.set_theta(own.Positive("rope_theta"));
  rope.set_factor(1);
  const std::string type = own.Text("rope_type", "");
  if (type == "proportional") {
    const double share = own.Positive(kShareKey, 1);
    if (share > 1) own.Refuse(kShareKey, "it must be at most 1");
    rope.set_still_pairs(
        head_size / 2 - static_cast<int>(std::min(share, 1.0) * head_size / 2));
    rope.set_factor(own.Positive("factor", 1));
  } else if (type == "default") {
    own.RequireDefault(kShareKey, 1);
  } else {
    own.Refuse("rope_type",
               "for Gemma 4 Lockstep supports only default and proportional");
  }
  return rope;
}

void ReadGemma4Ropes(const ConfigKeys& keys, v1::ModelShape& shape) {
  constexpr const char* kKey = "rope_parameters";
  keys.RequireDefault("rope_scaling", nullptr);
  const Json usual = {
      {kKey,
       {{"sliding_attention", {{"rope_type", "default"}, {"rope_theta", 1e4}}},
        {"full_attention",
         {{"rope_type", "proportional"},
          {"partial_rotary_factor", 0.25},
          {"rope_theta", 1e6}}}}}};
  absl::Status never_fails;
  const ConfigKeys by_type =
      (keys[kKey].is_null() ? ConfigKeys(usual, never_fails) : keys)
          .Child(kKey);
  if (!by_type["full_attention"].is_object())
    keys.Refuse(kKey, "it must have an object for each type of layer");
  *shape.mutable_rope() =
      ReadGemma4Rope(by_type.Child("full_attention"), shape.global_head_size());
  if (std::ranges::max(shape.windows()) > 0)
    *shape.mutable_window_rope() =
        ReadGemma4Rope(by_type.Child("sliding_attention"), shape.head_size());
}

void ReadSharedKeys(const ConfigKeys& keys, v1::ModelShape& shape) {
  constexpr const char* kKey = "num_kv_shared_layers";
  shape.set_borrowing_layers(keys.Integer(kKey, 0, 0, shape.layers() - 1));
  const auto& windows = shape.windows();
  const auto first_borrower = windows.end() - shape.borrowing_layers();
  if (std::any_of(first_borrower, windows.end(), [&](int window) {
        return std::count(windows.begin(), first_borrower, window) == 0;
      }))
    keys.Refuse(kKey, "that leaves a type of layer with no keys to share");
  if (keys.Flag("use_double_wide_mlp", false))
    shape.set_borrowing_mlp_width(2 * shape.mlp_width());
}

void ReadPerLayerInputs(const ConfigKeys& keys, v1::ModelShape& shape) {
  constexpr const char* kWidthKey = "hidden_size_per_layer_input";
  constexpr const char* kVocabKey = "vocab_size_per_layer_input";
  if (keys.IsExplicitNull(kWidthKey)) return;
  shape.set_per_layer_input_width(
      keys.Integer(kWidthKey, 256, 0, kMaxSize / shape.layers()));
  if (shape.per_layer_input_width() > 0 &&
      keys.Integer(kVocabKey, 262144) != shape.vocab_size())
    keys.Refuse(kVocabKey, fmt::format("Lockstep needs it to equal "
                                       "\"vocab_size\", {}",
                                       shape.vocab_size()));
}

void ReadGemma4Experts(const ConfigKeys& keys, v1::ModelShape& shape) {
  if (!keys.Flag("enable_moe_block", false)) return;
  for (const char* key :
       {"num_experts", "top_k_experts", "moe_intermediate_size"}) {
    if (keys[key].is_null()) keys.Refuse(key, "\"enable_moe_block\" needs it");
  }
  v1::ModelShape::Experts& experts = ReadExperts(
      keys, {.count = 1, .per_token = 1, .per_token_key = "top_k_experts"},
      shape);
  experts.set_width(keys.Integer("moe_intermediate_size", 1));
  experts.set_normalizes_weights(true);
  experts.set_beside_mlp(true);
}

void ReadGemma4(const ConfigKeys& keys, ModelConfig& config) {
  v1::ModelShape& shape = config.shape;
  ReadLlamaSizes(keys,
                 {.vocab_size = 262144,
                  .mlp_width = 9216,
                  .max_positions = 131072,
                  .key_value_heads = 4,
                  .head_size = 256,
                  .width = 2304,
                  .layers = 30,
                  .heads = 8,
                  .tied_head = true,
                  .padding_token = 0},
                 config);
  ReadAttentionBiases(keys, shape);
  keys.RequireDefault("hidden_activation", "gelu_pytorch_tanh");
  // With "vision", only images' tokens see ahead.
  keys.RequireDefault("use_bidirectional_attention", "vision");
  keys.RequireDefault("attn_logit_softcapping", nullptr);
  shape.set_activation(v1::ModelShape::ACTIVATION_GEGLU);
  ReadLayerTypes(
      keys, keys.Integer("sliding_window", 512),
      [](int layer) { return (layer + 1) % 6 != 0; }, shape);
  shape.set_windows(shape.layers() - 1, 0);  // transformers forces it too.
  shape.set_global_keys_are_values(keys.Flag("attention_k_eq_v", false));
  ReadGlobalHeads(keys, shape);
  ReadGemma4Ropes(keys, shape);
  ReadSharedKeys(keys, shape);
  ReadPerLayerInputs(keys, shape);
  ReadGemma4Experts(keys, shape);
  shape.set_qk_norm(true);
  shape.set_value_norm(true);
  shape.set_norms_after(true);
  shape.set_layer_scalars(true);
  shape.set_embedding_scale(std::sqrt(shape.width()));
  shape.set_attention_scale(1);
  shape.set_logit_cap(keys.Positive("final_logit_softcapping", 0));
}

}  // namespace

Family Gemma4Family() {
  ModuleNames modules = Gemma3Family().modules;
  modules.router = "router.proj";
  modules.experts_in = {"experts.gate_up_proj"};
  modules.experts_out = "experts.down_proj";
  modules.experts_form = Module::Form::kStackedExperts;
  return {.model_type = "gemma4_text",
          .architecture = "Gemma4ForCausalLM",
          .read_config = ReadGemma4,
          .modules = modules,
          .wrapper_type = "gemma4",
          .wrapper_architecture = "Gemma4ForConditionalGeneration"};
}

}  // namespace lockstep
