lockstep_library(safetensors SOURCES safetensors.cc DEPS lockstep_base)

lockstep_library(model
  SOURCES description.cc families/gpt2.cc families/llama.cc families/llama_like.cc
          families/mistral.cc families/qwen.cc family.cc hf_config.cc inventory.cc peft.cc
          presets.cc
  DEPS lockstep_messages lockstep_safetensors)
