#include "model/families/llama_like.h"

namespace lockstep {
namespace {

using v1::ModelShape;

void ReadHeads(const ConfigKeys& keys, const LlamaDefaults& defaults,
               ModelShape& shape) {
  shape.set_heads(keys.Integer("num_attention_heads", defaults.heads));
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

void ReadLlamaSizes(const ConfigKeys& keys, const LlamaDefaults& defaults,
                    ModelConfig& config) {
  ModelShape& shape = config.shape;
  shape.set_vocab_size(keys.Integer("vocab_size", defaults.vocab_size));
  shape.set_max_positions(
      keys.Integer("max_position_embeddings", defaults.max_positions));
  shape.set_width(keys.Integer("hidden_size", defaults.width));
  shape.set_mlp_width(keys.Integer("intermediate_size", defaults.mlp_width));
  shape.set_layers(
      keys.Integer("num_hidden_layers", defaults.layers, 1, kMaxLayers));
  ReadHeads(keys, defaults, shape);
  shape.set_norm(ModelShape::NORM_RMS);
  shape.set_norm_epsilon(keys.Number("rms_norm_eps", defaults.norm_epsilon));
  shape.mutable_windows()->Resize(shape.layers(), 0);
  shape.set_tied_head(keys.Flag("tie_word_embeddings", defaults.tied_head));
  if (!keys["pad_token_id"].is_null()) {
    // PyTorch counts a negative index from the end.
    const int vocab = shape.vocab_size();
    shape.set_padding_token(
        (keys.Integer("pad_token_id", 0, -vocab, vocab - 1) + vocab) % vocab);
  } else if (!keys.IsExplicitNull("pad_token_id") && defaults.padding_token &&
             *defaults.padding_token < shape.vocab_size()) {
    shape.set_padding_token(*defaults.padding_token);
  }
  config.asks_for_dropout = keys.Number("attention_dropout", 0) > 0;
}

void ReadLlamaLike(const ConfigKeys& keys, const LlamaDefaults& defaults,
                   ModelConfig& config, const RopeRules& rope) {
  ReadLlamaSizes(keys, defaults, config);
  ReadSwiGlu(keys, config.shape);
  ReadRope(keys, rope, config.shape);
}

void ReadSwiGlu(const ConfigKeys& keys, ModelShape& shape) {
  if (keys["hidden_act"] != "swish") keys.RequireDefault("hidden_act", "silu");
  shape.set_activation(ModelShape::ACTIVATION_SWIGLU);
}

void ReadAttentionBiases(const ConfigKeys& keys, ModelShape& shape) {
  shape.set_qkv_bias(keys.Flag("attention_bias", false));
  shape.set_attention_output_bias(shape.qkv_bias());
}

int ReadWindow(const ConfigKeys& keys, int fallback) {
  return keys.IsExplicitNull("sliding_window")
             ? 0
             : keys.Integer("sliding_window", fallback);
}

void ReadLayerTypes(const ConfigKeys& keys, int window,
                    const std::function<bool(int layer)>& slides,
                    ModelShape& shape) {
  const Json& types = keys["layer_types"];
  const bool listed = !types.is_null();
  if (listed && (!types.is_array() || std::ssize(types) != shape.layers()))
    return keys.Refuse("layer_types", "it must have one entry for each layer");
  for (int layer = 0; layer < shape.layers(); ++layer) {
    const bool sliding =
        listed ? types[layer] == "sliding_attention" : slides(layer);
    if (listed && !sliding && types[layer] != "full_attention")
      keys.Refuse(
          "layer_types",
          "Lockstep supports only full_attention and sliding_attention");
    shape.set_windows(layer, sliding ? window : 0);
  }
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
