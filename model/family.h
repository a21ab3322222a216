// A family is data: how its config.json is read, and what transformers calls
// its modules. Each has a file in families/.
#pragma once

#include <string>
#include <vector>

#include "model/config_keys.h"
#include "model/hf_config.h"
#include "model/hf_tensor.h"

namespace lockstep {

struct GatedDeltaNames {
  // For queries, keys and values; the result's gate; beta; and the decay.
  std::vector<std::string> in;
  std::string convolution;
  std::string a_log;
  std::string dt_bias;
  std::string norm;
  std::string out;
};

// The table of Gemma 4's per-layer embeddings, within the model's body.
inline constexpr const char* kPerLayerTokensModule = "embed_tokens_per_layer";

struct ModuleNames {
  std::string body;  // Comes before every name but the head's.
  std::string tokens;
  std::string positions;
  std::string blocks;
  std::string final_norm;
  // The rest are within a block. Lockstep fuses the modules of one list.
  std::string attention_norm;
  std::vector<std::string> qkv;
  std::string q_norm;
  std::string k_norm;
  std::string attention_out;
  std::string mlp_norm;
  std::vector<std::string> mlp_in;
  std::string mlp_out;
  std::string after_attention_norm;
  std::string after_mlp_norm;
  std::string sinks;
  std::string router;
  std::vector<std::string> experts_in;
  std::string experts_out;
  Module::Form experts_form = Module::Form::kEachExpert;
  std::vector<std::string> shared_expert_in;
  std::string shared_expert_out;
  std::string shared_expert_gate;
  GatedDeltaNames gated_delta;
};

struct Family {
  std::string model_type;
  std::string architecture;
  // Fills in all but the shape's family and initializer_range.
  void (*read_config)(const ConfigKeys& keys, ModelConfig& config) = nullptr;
  ModuleNames modules;
  // The blocks' matrices are stored [inputs, outputs].
  bool stores_transposed = false;
  // Layers that add to the residual stream start smaller by √(2 · layers).
  bool shrinks_residual_layers = false;
  // The checkpoint that holds such a model beside a vision tower, if there is
  // one.
  std::string wrapper_type;
  std::string wrapper_architecture;
};

Family Gemma3Family();
Family Gemma4Family();
Family Gpt2Family();
Family GptOssFamily();
Family GraniteFamily();
Family LlamaFamily();
Family MistralFamily();
Family MixtralFamily();
Family Olmo2Family();
Family Olmo3Family();
Family Phi3Family();
Family Qwen2Family();
Family Qwen3Family();
Family Qwen3MoeFamily();
Family Qwen35Family();
Family Qwen35MoeFamily();
Family SmolLm3Family();

const std::vector<Family>& Families();

// Null if there is none of that model_type.
const Family* FindFamily(const std::string& model_type);

// What comes before every name but the head's, as transformers names the
// modules.
std::string BodyNameOf(const v1::ModelShape& shape);

// The per-layer embeddings' tensor, or "" if the model has none.
std::string PerLayerTableOf(const v1::ModelShape& shape);

}  // namespace lockstep
