lockstep_library(inference
  SOURCES evaluate.cc host_key_value_cache.cc loaded_model.cc model_source.cc sample.cc
  DEPS lockstep_storage)
target_compile_options(lockstep_inference PRIVATE -ftree-vectorize)
