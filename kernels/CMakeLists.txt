if(LOCKSTEP_SANITIZE)
  add_compile_options(-O1)
endif()

lockstep_library(kernels
  SOURCES op_check.cc op_rules/distillation.cc op_rules/experts.cc op_rules/layers.cc
          op_rules/lora_dropout.cc op_rules/losses.cc op_rules/update.cc
          op_rules/linear_attention.cc delta_rule_passes.cc
  DEPS lockstep_base)

lockstep_library(reference
  SOURCES reference/reference_attention.cc reference/reference_device.cc
          reference/reference_experts.cc reference/reference_layers.cc
          reference/reference_distillation.cc reference/reference_lora_dropout.cc
          reference/reference_linear_attention.cc reference/reference_optimizer.cc
  DEPS lockstep_kernels)

# Highway includes each of these once for each instruction set.
set(vector_sources
    cpu/activation.cc cpu/attention_backward.cc cpu/attention_decode.cc
    cpu/attention_forward.cc cpu/attention_sinks.cc cpu/cross_entropy.cc cpu/elementwise.cc
    cpu/embedding.cc cpu/expert_stacks.cc cpu/float_tile_kernel.cc cpu/norm.cc cpu/optimizer.cc
    cpu/logit_cap.cc
    cpu/distillation.cc cpu/lora_dropout.cc cpu/pack.cc cpu/preference.cc cpu/rope.cc cpu/routing.cc
    cpu/convolution.cc cpu/delta_rule.cc cpu/gates.cc)
set_source_files_properties(${vector_sources} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
lockstep_library(cpu
  SOURCES ${vector_sources} cpu/amx_tile_kernel.cc cpu/bf16_tile_kernel.cc
          cpu/balance_loss.cc cpu/cpu_device.cc cpu/cpu_stream.cc cpu/dequantize.cc cpu/fp8.cc
          cpu/grouped_matmul.cc cpu/instruction_set.cc
          cpu/matmul.cc cpu/packed_operands.cc cpu/scale_picks.cc cpu/thread_pool.cc
  DEPS lockstep_kernels PkgConfig::highway)
# Rounding happens where the source says, so every instruction set with FMA
# applies the same update to the weights.
target_compile_options(lockstep_cpu PRIVATE -ffp-contract=off)
if(LOCKSTEP_SANITIZE)
  # Guarding the scope of every inlined vector would double the time to compile.
  set_source_files_properties(${vector_sources} PROPERTIES
                              COMPILE_OPTIONS -fno-sanitize-address-use-after-scope)
else()
  target_compile_options(lockstep_cpu PRIVATE -O3)
endif()
# Highway builds each op for AVX-512, AVX2 and a 128-bit baseline (SSSE3 or
# NEON). Registers are kept in arrays, which SVE's sizeless types cannot be.
target_compile_definitions(lockstep_cpu PRIVATE
  "HWY_DISABLED_TARGETS=(HWY_SSE4|HWY_AVX3_DL|HWY_SVE|HWY_SVE2|HWY_SVE_256|HWY_SVE2_128)")
if(CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  target_compile_options(lockstep_cpu PRIVATE -mssse3)
endif()

lockstep_library(conformance
  SOURCES selftest/decode_scenarios.cc selftest/dropout_scenarios.cc
          selftest/fp8_scenarios.cc selftest/gated_scenarios.cc
          selftest/grouped_scenarios.cc selftest/routing_scenarios.cc selftest/scenarios.cc
          selftest/distillation_scenarios.cc selftest/linear_attention_scenarios.cc
          selftest/scaling_scenarios.cc
          selftest/sink_scenarios.cc selftest/suite.cc selftest/workbench.cc
  DEPS lockstep_reference)

if(LOCKSTEP_HAVE_CUDA)
  add_subdirectory(cuda)
endif()
