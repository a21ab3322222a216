#include "model/family.h"

namespace lockstep {
namespace {

using v1::ModelShape;

void ReadGpt2(const ConfigKeys& keys, ModelConfig& config) {
  ModelShape& shape = config.shape;
  // transformers takes the general names too, and prefers them.
  const auto size = [&](const std::string& general, const std::string& own,
                        int fallback, int most) {
    return keys.Integer(general, keys.Integer(own, fallback, 1, most), 1, most);
  };
  shape.set_vocab_size(keys.Integer("vocab_size", 50257));
  shape.set_max_positions(
      size("max_position_embeddings", "n_positions", 1024, kMaxSize));
  shape.set_width(size("hidden_size", "n_embd", 768, kMaxSize));
  shape.set_layers(size("num_hidden_layers", "n_layer", 12, kMaxLayers));
  shape.set_heads(size("num_attention_heads", "n_head", 12, kMaxSize));
  shape.set_key_value_heads(shape.heads());
  shape.set_head_size(shape.width() / shape.heads());
  if (shape.width() % shape.heads() != 0)
    keys.Refuse("n_head", "it must divide \"n_embd\"");
  shape.set_mlp_width(keys.Integer("n_inner", 4 * shape.width()));
  shape.set_norm(ModelShape::NORM_LAYER);
  shape.set_norm_epsilon(keys.Number("layer_norm_epsilon", 1e-5));
  const std::string activation = keys.Text("activation_function", "gelu_new");
  const bool tanh = activation == "gelu_new" ||
                    activation == "gelu_pytorch_tanh" ||
                    activation == "gelu_fast";
  if (!tanh && activation != "gelu")
    keys.Refuse("activation_function",
                "Lockstep supports only gelu_new and gelu");
  shape.set_activation(tanh ? ModelShape::ACTIVATION_GELU_TANH
                            : ModelShape::ACTIVATION_GELU_ERF);
  shape.set_qkv_bias(true);
  shape.set_attention_output_bias(true);
  shape.set_mlp_bias(true);
  shape.set_tied_head(keys.Flag("tie_word_embeddings", true));
  shape.mutable_windows()->Resize(shape.layers(), 0);
  keys.RequireDefault("scale_attn_weights", true);
  keys.RequireDefault("scale_attn_by_inverse_layer_idx", false);
  keys.RequireDefault("add_cross_attention", false);
  for (const char* key : {"resid_pdrop", "embd_pdrop", "attn_pdrop"}) {
    config.asks_for_dropout |= keys.Number(key, 0.1) > 0;
  }
}

}  // namespace

Family Gpt2Family() {
  return {.model_type = "gpt2",
          .architecture = "GPT2LMHeadModel",
          .read_config = ReadGpt2,
          .modules = {.body = "transformer.",
                      .tokens = "wte",
                      .positions = "wpe",
                      .blocks = "h",
                      .final_norm = "ln_f",
                      .attention_norm = "ln_1",
                      .qkv = {"attn.c_attn"},
                      .attention_out = "attn.c_proj",
                      .mlp_norm = "ln_2",
                      .mlp_in = {"mlp.c_fc"},
                      .mlp_out = "mlp.c_proj"},
          .stores_transposed = true,
          .shrinks_residual_layers = true};
}

}  // namespace lockstep
