#include "model/presets.h"

#include <array>

#include "base/text.h"

namespace lockstep {
namespace {

struct Preset {
  std::string_view name;
  std::string_view config;
};

constexpr std::array kPresets = {
    Preset{"tiny", R"({
      "model_type": "llama", "vocab_size": 256, "max_position_embeddings": 1024,
      "num_hidden_layers": 3, "hidden_size": 96, "intermediate_size": 256,
      "num_attention_heads": 3, "tie_word_embeddings": true,
      "bos_token_id": 0, "eos_token_id": 0})"},
    Preset{"gpt2-124m", R"({
      "model_type": "gpt2", "vocab_size": 50257, "n_positions": 1024,
      "n_layer": 12, "n_embd": 768, "n_head": 12,
      "resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0})"},
    Preset{"smollm2-135m", R"({
      "model_type": "llama", "vocab_size": 49152, "max_position_embeddings": 8192,
      "num_hidden_layers": 30, "hidden_size": 576, "intermediate_size": 1536,
      "num_attention_heads": 9, "num_key_value_heads": 3, "rms_norm_eps": 1e-5,
      "rope_theta": 100000, "tie_word_embeddings": true,
      "initializer_range": 0.041666666666666664,
      "bos_token_id": 0, "eos_token_id": 0})"},
    Preset{"qwen2.5-1.5b", R"({
      "model_type": "qwen2", "vocab_size": 151936,
      "max_position_embeddings": 32768, "num_hidden_layers": 28,
      "hidden_size": 1536, "intermediate_size": 8960, "num_attention_heads": 12,
      "num_key_value_heads": 2, "rope_theta": 1000000,
      "tie_word_embeddings": true})"},
    Preset{"qwen2.5-7b", R"({
      "model_type": "qwen2", "vocab_size": 152064,
      "max_position_embeddings": 32768, "num_hidden_layers": 28,
      "hidden_size": 3584, "intermediate_size": 18944, "num_attention_heads": 28,
      "num_key_value_heads": 4, "rope_theta": 1000000})"},
    Preset{"qwen3-0.6b", R"({
      "model_type": "qwen3", "vocab_size": 151936, "max_position_embeddings": 40960,
      "num_hidden_layers": 28, "hidden_size": 1024, "intermediate_size": 3072,
      "num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128,
      "rope_theta": 1000000.0, "rms_norm_eps": 1e-6, "tie_word_embeddings": true,
      "bos_token_id": 151643, "eos_token_id": 151645})"},
    Preset{"qwen3-4b", R"({
      "model_type": "qwen3", "vocab_size": 151936, "max_position_embeddings": 40960,
      "num_hidden_layers": 36, "hidden_size": 2560, "intermediate_size": 9728,
      "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128,
      "rope_theta": 1000000.0, "rms_norm_eps": 1e-6, "tie_word_embeddings": true,
      "bos_token_id": 151643, "eos_token_id": 151645})"},
    Preset{"qwen3.5-0.8b", R"({
      "model_type": "qwen3_5_text", "max_position_embeddings": 262144,
      "num_hidden_layers": 24, "hidden_size": 1024, "intermediate_size": 3584,
      "num_attention_heads": 8, "num_key_value_heads": 2,
      "linear_num_value_heads": 16, "tie_word_embeddings": true,
      "rope_theta": 10000000, "eos_token_id": 248044})"},
    Preset{"qwen3.5-4b", R"({
      "model_type": "qwen3_5_text", "max_position_embeddings": 262144,
      "hidden_size": 2560, "intermediate_size": 9216,
      "tie_word_embeddings": true,
      "rope_theta": 10000000, "eos_token_id": 248044})"},
    Preset{"qwen3.5-27b", R"({
      "model_type": "qwen3_5_text", "max_position_embeddings": 262144,
      "num_hidden_layers": 64, "hidden_size": 5120, "intermediate_size": 17408,
      "num_attention_heads": 24, "linear_num_value_heads": 48,
      "rope_theta": 10000000, "eos_token_id": 248044})"},
    Preset{"gemma4-e2b", R"({
      "model_type": "gemma4_text", "num_hidden_layers": 35, "hidden_size": 1536,
      "intermediate_size": 6144, "num_key_value_heads": 1,
      "num_kv_shared_layers": 20, "use_double_wide_mlp": true,
      "final_logit_softcapping": 30.0, "layer_types": [
        "sliding_attention", "sliding_attention", "sliding_attention",
        "sliding_attention", "full_attention",
        "sliding_attention", "sliding_attention", "sliding_attention",
        "sliding_attention", "full_attention",
        "sliding_attention", "sliding_attention", "sliding_attention",
        "sliding_attention", "full_attention",
        "sliding_attention", "sliding_attention", "sliding_attention",
        "sliding_attention", "full_attention",
        "sliding_attention", "sliding_attention", "sliding_attention",
        "sliding_attention", "full_attention",
        "sliding_attention", "sliding_attention", "sliding_attention",
        "sliding_attention", "full_attention",
        "sliding_attention", "sliding_attention", "sliding_attention",
        "sliding_attention", "full_attention"]})"},
    Preset{"gemma4-e4b", R"({
      "model_type": "gemma4_text", "num_hidden_layers": 42, "hidden_size": 2560,
      "intermediate_size": 10240, "num_key_value_heads": 2,
      "num_kv_shared_layers": 18, "final_logit_softcapping": 30.0})"},
    Preset{"gemma4-31b", R"({
      "model_type": "gemma4_text", "num_hidden_layers": 60, "hidden_size": 5376,
      "intermediate_size": 21504, "num_attention_heads": 32,
      "num_key_value_heads": 16, "num_global_key_value_heads": 4,
      "attention_k_eq_v": true, "hidden_size_per_layer_input": 0,
      "sliding_window": 1024, "max_position_embeddings": 262144,
      "final_logit_softcapping": 30.0})"},
    Preset{"gemma4-26b-a4b", R"({
      "model_type": "gemma4_text", "num_hidden_layers": 30, "hidden_size": 2816,
      "intermediate_size": 2112, "num_attention_heads": 16,
      "num_key_value_heads": 8, "num_global_key_value_heads": 2,
      "attention_k_eq_v": true, "hidden_size_per_layer_input": 0,
      "sliding_window": 1024, "max_position_embeddings": 262144,
      "enable_moe_block": true, "num_experts": 128, "top_k_experts": 8,
      "moe_intermediate_size": 704, "final_logit_softcapping": 30.0})"},
    Preset{"llama-7b", R"({
      "model_type": "llama", "vocab_size": 32000,
      "max_position_embeddings": 4096, "num_hidden_layers": 32,
      "hidden_size": 4096, "intermediate_size": 11008,
      "num_attention_heads": 32, "rms_norm_eps": 1e-5})"},
    Preset{"llama3-8b", R"({
      "model_type": "llama", "vocab_size": 128256,
      "max_position_embeddings": 8192, "num_hidden_layers": 32,
      "hidden_size": 4096, "intermediate_size": 14336, "rope_theta": 500000,
      "num_attention_heads": 32, "num_key_value_heads": 8,
      "rms_norm_eps": 1e-5})"},
    Preset{"llama-13b", R"({
      "model_type": "llama", "vocab_size": 32000,
      "max_position_embeddings": 4096, "num_hidden_layers": 40,
      "hidden_size": 5120, "intermediate_size": 13824,
      "num_attention_heads": 40, "rms_norm_eps": 1e-5})"},
    Preset{"llama3-70b", R"({
      "model_type": "llama", "vocab_size": 128256,
      "max_position_embeddings": 8192, "num_hidden_layers": 80,
      "hidden_size": 8192, "intermediate_size": 28672, "rope_theta": 500000,
      "num_attention_heads": 64, "num_key_value_heads": 8,
      "rms_norm_eps": 1e-5})"},
    Preset{"mixtral-8x7b", R"({
      "model_type": "mixtral", "vocab_size": 32000,
      "max_position_embeddings": 32768, "num_hidden_layers": 32,
      "hidden_size": 4096, "intermediate_size": 14336, "rope_theta": 1000000,
      "num_attention_heads": 32, "num_key_value_heads": 8,
      "num_local_experts": 8, "num_experts_per_tok": 2, "rms_norm_eps": 1e-5})"},
    Preset{"qwen3-30b-a3b", R"({
      "model_type": "qwen3_moe", "vocab_size": 151936,
      "max_position_embeddings": 40960, "num_hidden_layers": 48,
      "hidden_size": 2048, "num_attention_heads": 32, "num_key_value_heads": 4,
      "head_dim": 128, "rope_theta": 1000000.0, "rms_norm_eps": 1e-6,
      "num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": true,
      "moe_intermediate_size": 768,
      "bos_token_id": 151643, "eos_token_id": 151645})"},
    Preset{"qwen3.5-35b-a3b", R"({
      "model_type": "qwen3_5_moe_text", "max_position_embeddings": 262144,
      "num_hidden_layers": 40, "num_experts": 256,
      "rope_theta": 10000000, "eos_token_id": 248044})"},
    Preset{"gpt-oss-20b", R"({
      "model_type": "gpt_oss", "num_hidden_layers": 24, "num_local_experts": 32,
      "quantization_config": {"quant_method": "mxfp4"},
      "eos_token_id": 200002, "pad_token_id": 199999})"},
    Preset{"gpt-oss-120b", R"({
      "model_type": "gpt_oss", "num_hidden_layers": 36, "num_local_experts": 128,
      "quantization_config": {"quant_method": "mxfp4"},
      "eos_token_id": 200002, "pad_token_id": 199999})"},
};

}  // namespace

absl::StatusOr<ModelConfig> PresetConfig(const std::string& name) {
  std::vector<std::string> names;
  for (const Preset& preset : kPresets) {
    if (names.emplace_back(preset.name) == name) {
      return ParseModelConfig(std::string(preset.config), name);
    }
  }
  return InvalidArgument("there is no preset \"{}\". Use {}.", name,
                         ListAlternatives(names));
}

}  // namespace lockstep
