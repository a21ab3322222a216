// What the families that descend from Llama share.
#pragma once

#include <functional>
#include <optional>

#include "model/families/rope_config.h"
#include "model/family.h"

namespace lockstep {

// What transformers assumes for a key that is absent.
struct LlamaDefaults {
  int vocab_size = 32000;
  int mlp_width = 11008;
  int max_positions = 2048;
  int key_value_heads = 0;  // 0: as many as query heads.
  int head_size = 0;        // 0: the width over the heads.
  int width = 4096;
  int layers = 32;
  int heads = 32;
  double norm_epsilon = 1e-6;
  bool tied_head = false;
  std::optional<int> padding_token;
};

// Both leave the model with no biases, windows or norms on queries and keys.
// The first also leaves its activation and RoPE to be read.
void ReadLlamaSizes(const ConfigKeys& keys, const LlamaDefaults& defaults,
                    ModelConfig& config);
void ReadLlamaLike(const ConfigKeys& keys, const LlamaDefaults& defaults,
                   ModelConfig& config, const RopeRules& rope = {});

void ReadSwiGlu(const ConfigKeys& keys, v1::ModelShape& shape);

// From "attention_bias".
void ReadAttentionBiases(const ConfigKeys& keys, v1::ModelShape& shape);

// From "sliding_window"; 0 for none.
int ReadWindow(const ConfigKeys& keys, int fallback = 4096);

// Gives `window` to the layers that "layer_types" lists as sliding, or else
// that `slides`.
void ReadLayerTypes(const ConfigKeys& keys, int window,
                    const std::function<bool(int layer)>& slides,
                    v1::ModelShape& shape);

ModuleNames LlamaModules();

}  // namespace lockstep
