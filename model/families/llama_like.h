// What the families that descend from Llama share.
#pragma once

#include "model/family.h"

namespace lockstep {

// What transformers assumes for a key that is absent.
struct LlamaDefaults {
  int vocab_size = 32000;
  int mlp_width = 11008;
  int max_positions = 2048;
  int key_value_heads = 0;  // 0: as many as query heads.
  int head_size = 0;        // 0: the width over the heads.
};

// Leaves the model with no biases, windows or norms on queries and keys.
void ReadLlamaLike(const ConfigKeys& keys, const LlamaDefaults& defaults,
                   ModelConfig& config);

// From "attention_bias".
void ReadAttentionBiases(const ConfigKeys& keys, v1::ModelShape& shape);

// From "sliding_window"; 0 for none.
int ReadWindow(const ConfigKeys& keys);

ModuleNames LlamaModules();

}  // namespace lockstep
