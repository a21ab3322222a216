lockstep_test(kernels
  SOURCES conformance_test.cc delta_rule_test.cc dropout_mask_test.cc
          emulated_amx.cc emulated_bf16.cc expert_rules_test.cc fp8_test.cc
          large_table_test.cc stream_test.cc thread_pool_test.cc
  DEPS lockstep_conformance lockstep_cpu)
# SIMDe passes 512-bit vectors by value, which GCC remarks on.
set_source_files_properties(emulated_amx.cc emulated_bf16.cc PROPERTIES
  COMPILE_OPTIONS "-O1;-Wno-psabi")
