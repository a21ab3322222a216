#include "model/families/llama_like.h"

namespace lockstep {
namespace {

using v1::ModelShape;

void ReadRope(const ConfigKeys& keys, ModelShape::Rope& rope) {
  const char* name =
      keys["rope_scaling"].empty() ? "rope_parameters" : "rope_scaling";
  if (!keys[name].is_null() && !keys[name].is_object())
    keys.Refuse(name, "it must be an object");
  const ConfigKeys scaling = keys.Child(name);
  const ConfigKeys& theta_holder =
      scaling["rope_theta"].is_null() ? keys : scaling;
  rope.set_theta(theta_holder["rope_theta"].is_null()
                     ? 10000
                     : theta_holder.Positive("rope_theta"));
  keys.RequireDefault("partial_rotary_factor", 1);
  scaling.RequireDefault("partial_rotary_factor", 1);
  const char* type_key = scaling["rope_type"].is_null() ? "type" : "rope_type";
  const std::string type = scaling.Text(type_key, "default");
  if (type != "default" && type != "linear" && type != "llama3") {
    scaling.Refuse(type_key,
                   "Lockstep supports only default, linear and llama3 RoPE");
  }
  rope.set_factor(type == "default" ? 1 : scaling.Positive("factor"));
  if (type != "llama3") return;
  rope.set_low_frequency_factor(scaling.Positive("low_freq_factor"));
  rope.set_high_frequency_factor(scaling.Positive("high_freq_factor"));
  if (rope.high_frequency_factor() <= rope.low_frequency_factor()) {
    scaling.Refuse("high_freq_factor", "it must be above \"low_freq_factor\"");
  }
  rope.set_original_positions(
      scaling.Integer("original_max_position_embeddings",
                      keys.Integer("max_position_embeddings", 2048)));
}

void ReadHeads(const ConfigKeys& keys, const LlamaDefaults& defaults,
               ModelShape& shape) {
  shape.set_heads(keys.Integer("num_attention_heads", 32));
  const int usual = defaults.key_value_heads;
  const bool same = usual == 0 || keys.IsExplicitNull("num_key_value_heads");
  shape.set_key_value_heads(
      keys.Integer("num_key_value_heads", same ? shape.heads() : usual));
  if (shape.heads() % shape.key_value_heads() != 0) {
    keys.Refuse(
        "num_attention_heads",
        fmt::format("it must be a multiple of \"num_key_value_heads\", {}",
                    shape.key_value_heads()));
  }
  shape.set_head_size(keys.Integer(
      "head_dim", defaults.head_size > 0 ? defaults.head_size
                                         : shape.width() / shape.heads()));
  if (shape.head_size() == 0 || shape.head_size() % 2 != 0) {
    keys.Refuse("head_dim",
                fmt::format("rotary positions need an even head size, not {}",
                            shape.head_size()));
  }
  if (int64_t{shape.heads()} * shape.head_size() > kMaxSize) {
    keys.Refuse("head_dim",
                fmt::format("the heads may be {} wide in all", kMaxSize));
  }
}

}  // namespace

void ReadLlamaLike(const ConfigKeys& keys, const LlamaDefaults& defaults,
                   ModelConfig& config) {
  ModelShape& shape = config.shape;
  shape.set_vocab_size(keys.Integer("vocab_size", defaults.vocab_size));
  shape.set_max_positions(
      keys.Integer("max_position_embeddings", defaults.max_positions));
  shape.set_width(keys.Integer("hidden_size", 4096));
  shape.set_mlp_width(keys.Integer("intermediate_size", defaults.mlp_width));
  shape.set_layers(keys.Integer("num_hidden_layers", 32, 1, kMaxLayers));
  ReadHeads(keys, defaults, shape);
  shape.set_norm(ModelShape::NORM_RMS);
  shape.set_norm_epsilon(keys.Number("rms_norm_eps", 1e-6));
  if (keys["hidden_act"] != "swish") keys.RequireDefault("hidden_act", "silu");
  shape.set_activation(ModelShape::ACTIVATION_SWIGLU);
  ReadRope(keys, *shape.mutable_rope());
  shape.mutable_windows()->Resize(shape.layers(), 0);
  shape.set_tied_head(keys.Flag("tie_word_embeddings", false));
  if (!keys["pad_token_id"].is_null()) {
    // PyTorch counts a negative index from the end.
    const int vocab = shape.vocab_size();
    shape.set_padding_token(
        (keys.Integer("pad_token_id", 0, -vocab, vocab - 1) + vocab) % vocab);
  }
  config.asks_for_dropout = keys.Number("attention_dropout", 0) > 0;
}

void ReadAttentionBiases(const ConfigKeys& keys, ModelShape& shape) {
  shape.set_qkv_bias(keys.Flag("attention_bias", false));
  shape.set_attention_output_bias(shape.qkv_bias());
}

int ReadWindow(const ConfigKeys& keys) {
  return keys.IsExplicitNull("sliding_window")
             ? 0
             : keys.Integer("sliding_window", 4096);
}

ModuleNames LlamaModules() {
  return {.body = "model.",
          .tokens = "embed_tokens",
          .blocks = "layers",
          .final_norm = "norm",
          .attention_norm = "input_layernorm",
          .qkv = {"self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"},
          .q_norm = "self_attn.q_norm",
          .k_norm = "self_attn.k_norm",
          .attention_out = "self_attn.o_proj",
          .mlp_norm = "post_attention_layernorm",
          .mlp_in = {"mlp.gate_proj", "mlp.up_proj"},
          .mlp_out = "mlp.down_proj"};
}

}  // namespace lockstep
