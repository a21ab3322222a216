lockstep_library(safetensors SOURCES safetensors.cc DEPS lockstep_base)

lockstep_library(model
  SOURCES description.cc families/gemma.cc families/gpt2.cc families/granite.cc families/llama.cc
          families/llama_like.cc families/mistral.cc families/olmo.cc families/phi.cc
          families/qwen.cc families/rope_config.cc families/smollm.cc family.cc hf_config.cc
          inventory.cc peft.cc presets.cc
  DEPS lockstep_messages lockstep_safetensors)
