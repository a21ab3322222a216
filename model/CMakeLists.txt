lockstep_library(safetensors SOURCES safetensors.cc DEPS lockstep_base)

lockstep_library(model
  SOURCES description.cc expert_names.cc families/experts_config.cc families/gemma.cc
          families/gemma4.cc families/gpt2.cc layers/mlp_and_experts.cc layers/per_layer_inputs.cc
          families/gpt_oss.cc families/granite.cc families/llama.cc families/llama_like.cc
          families/mistral.cc families/olmo.cc families/phi.cc families/qwen.cc
          families/qwen3_5.cc layers/gated_delta.cc
          families/rope_config.cc families/smollm.cc family.cc hf_config.cc hf_tensor.cc
          inventory.cc layer_spec.cc layers/attention.cc layers/branch.cc layers/declarer.cc
          layers/embedding.cc layers/experts.cc layers/linear.cc layers/mlp.cc layers/norm.cc
          peft.cc peft_experts.cc presets.cc saved_modules.cc
  DEPS lockstep_messages lockstep_safetensors)
set_target_properties(lockstep_model PROPERTIES UNITY_BUILD_BATCH_SIZE 0)
