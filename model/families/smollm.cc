#include "model/families/llama_like.h"

namespace lockstep {
namespace {

void ReadSmolLm3(const ConfigKeys& keys, ModelConfig& config) {
  v1::ModelShape& shape = config.shape;
  ReadLlamaLike(keys,
                {.vocab_size = 128256,
                 .max_positions = 32768,
                 .key_value_heads = 4,
                 .width = 2048,
                 .layers = 36,
                 .heads = 16,
                 .tied_head = true,
                 .padding_token = 128004},
                config, {.theta = 2e6});
  ReadAttentionBiases(keys, shape);
  shape.set_mlp_bias(keys.Flag("mlp_bias", false));
  // Despite its name, the list has a 1 for each layer that does use RoPE.
  const Json& uses_rope = keys["no_rope_layers"];
  if (!uses_rope.is_null() &&
      (!uses_rope.is_array() || std::ssize(uses_rope) < shape.layers()))
    return keys.Refuse("no_rope_layers",
                       "it must have one entry for each layer");
  const int period = keys.Integer("no_rope_layer_interval", 4);
  const auto lacks_rope = [&](int layer) {
    return uses_rope.is_null()
               ? (layer + 1) % period == 0
               : uses_rope[layer] == 0 || uses_rope[layer] == false;
  };
  for (int layer = 0; layer < shape.layers(); ++layer) {
    if (lacks_rope(layer)) shape.add_layers_without_rope(layer);
  }
  ReadLayerTypes(keys,
                 keys.Flag("use_sliding_window", false)
                     ? ReadWindow(keys, /*fallback=*/0)
                     : 0,
                 lacks_rope, shape);
}

}  // namespace

Family SmolLm3Family() {
  return {.model_type = "smollm3",
          .architecture = "SmolLM3ForCausalLM",
          .read_config = ReadSmolLm3,
          .modules = LlamaModules()};
}

}  // namespace lockstep
