#include "model/families/llama_like.h"

namespace lockstep {
namespace {

void ReadPhi3(const ConfigKeys& keys, ModelConfig& config) {
  ReadLlamaLike(keys,
                {.vocab_size = 32064,
                 .mlp_width = 8192,
                 .max_positions = 4096,
                 .width = 3072,
                 .norm_epsilon = 1e-5,
                 .padding_token = 32000},
                config, {.like_phi = true});
  for (int32_t& window : *config.shape.mutable_windows())
    window = ReadWindow(keys, /*fallback=*/0);
  for (const char* key : {"resid_pdrop", "embd_pdrop"})
    config.asks_for_dropout |= keys.Number(key, 0) > 0;
}

}  // namespace

// Phi-4 too.
Family Phi3Family() {
  ModuleNames modules = LlamaModules();
  modules.qkv = {"self_attn.qkv_proj"};
  modules.mlp_in = {"mlp.gate_up_proj"};
  return {.model_type = "phi3",
          .architecture = "Phi3ForCausalLM",
          .read_config = ReadPhi3,
          .modules = modules};
}

}  // namespace lockstep
