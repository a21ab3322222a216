# For the linter, which reads them.
add_custom_target(generated_test_sources)

if(NOT LOCKSTEP_HAVE_CUDA)
  lockstep_test(cuda_kernels SOURCES no_toolkit_test.cc)
  return()
endif()

# The production sources, unchanged, on the harness.
get_target_property(kernels lockstep_cuda_kernels CUDA_SOURCES)
lockstep_library(emulated_kernels SOURCES ${kernels})
lockstep_emulate(lockstep_emulated_kernels)
target_link_libraries(lockstep_emulated_kernels INTERFACE lockstep_kernels)
target_compile_options(lockstep_emulated_kernels PRIVATE -O1)
add_library(lockstep_emulated_cuda INTERFACE)
target_link_libraries(lockstep_emulated_cuda INTERFACE
  lockstep_no_cudnn lockstep_cuda_host lockstep_emulated_kernels)

lockstep_test(cuda_kernels
  SOURCES attention_schedule_test.cc conformance_test.cc delta_rule_test.cc grouped_matmul_test.cc
          hopper_matmul_test.cc large_index_test.cc traffic_test.cc
  DEPS lockstep_attention_replay lockstep_conformance lockstep_emulated_cuda)

if(LOCKSTEP_CUTLASS_INCLUDE)
  lockstep_test(cutlass_layout SOURCES cutlass_layout_test.cu cutlass_layouts.cc DEPS lockstep_emulated_cuda)
  target_include_directories(cutlass_layout_test SYSTEM PRIVATE ${LOCKSTEP_CUTLASS_INCLUDE})
  set_target_properties(cutlass_layout_test PROPERTIES UNITY_BUILD OFF)
  lockstep_emulate(cutlass_layout_test)
endif()

set(planted ${CMAKE_CURRENT_BINARY_DIR}/planted_kernels.cu)
set(folder ${PROJECT_SOURCE_DIR}/kernels/cuda)
file(GLOB_RECURSE originals ${folder}/*.h ${folder}/*.cu)
add_custom_command(OUTPUT ${planted} DEPENDS ${originals} plant.cmake VERBATIM
  COMMAND ${CMAKE_COMMAND} -DFROM=${folder} -DTO=${planted}
          -P ${CMAKE_CURRENT_SOURCE_DIR}/plant.cmake)
add_custom_target(planted_kernels DEPENDS ${planted})
add_dependencies(generated_test_sources planted_kernels)
add_library(lockstep_planted OBJECT planted_calls.cu ${planted})
add_dependencies(lockstep_planted planted_kernels)
set_target_properties(lockstep_planted PROPERTIES UNITY_BUILD OFF)
target_compile_options(lockstep_planted PRIVATE -O1)
lockstep_emulate(lockstep_planted)
target_link_options(lockstep_planted INTERFACE
  LINKER:--wrap=cudaStreamWaitEvent,--wrap=cudaMemcpyAsync,--wrap=cublasLtMatrixLayoutCreate
  LINKER:--wrap=_ZN8lockstep4cuda11RunInChunksERKNS_16DeltaRuleForwardERKNS0_5QueueE
  LINKER:--wrap=_ZN8lockstep4cuda11RunInChunksERKNS_17DeltaRuleBackwardERKNS0_5QueueE
  LINKER:--wrap=_ZN8lockstep4cuda6RunMmaERKNS_13GroupedMatMulERKNS0_5QueueE
  LINKER:--wrap=_ZN8lockstep4cuda6RunMmaERKNS_21GroupedWeightGradientERKNS0_5QueueE)

lockstep_library(gpu_ranks SOURCES gpu_ranks.cc
                 DEPS lockstep_cuda_backend lockstep_storage lockstep_emulated_cuda lockstep_test_support)
# These need nothing from nvcc, so they are quick enough to build under ASan.
lockstep_test(cuda_backend
  SOURCES attention_trial_test.cc grouped_choice_test.cc kernel_choice_test.cc
          matmul_choice_test.cc nccl_communicator_test.cc
  DEPS lockstep_gpu_ranks)

lockstep_test(cuda_layers SOURCES context_step_test.cc conversions_test.cc
              decoding_test.cc distillation_step_test.cc long_step_test.cc
              DEPS lockstep_gpu_ranks lockstep_inference)

lockstep_test(cuda_step
  SOURCES cudnn_engine_test.cc delta_rule_faults_test.cc
          grouped_faults_test.cc machine_code_test.cc planted_faults_test.cc
          policy_step_test.cc preference_step_test.cc step_test.cc wgmma_registers.cc
          planted_turns_test.cc wgmma_registers_test.cc
  DEPS lockstep_planted lockstep_gpu_ranks)

get_target_property(objects lockstep_cuda_kernels CUDA_OBJECTS)
list(JOIN objects | objects)
list(JOIN LOCKSTEP_CUDA_ARCHITECTURES | architectures)
target_compile_definitions(cuda_step_test PRIVATE
  "LOCKSTEP_CUDA_OBJECTS=\"${objects}\";LOCKSTEP_CUDA_ARCHITECTURES=\"${architectures}\";LOCKSTEP_CUOBJDUMP=\"${LOCKSTEP_CUOBJDUMP}\"")
add_dependencies(cuda_step_test lockstep_cuda_kernels)

if(TARGET lockstep_fake_nvml)
  # Linked, so that it is what dlopen finds.
  target_sources(cuda_step_test PRIVATE machine_test.cc)
  target_link_libraries(cuda_step_test PRIVATE lockstep_gpus
                        -Wl,--no-as-needed lockstep_fake_nvml -Wl,--as-needed)
  add_dependencies(cuda_step_test lockstep-worker-cuda)
endif()

if(LOCKSTEP_HAVE_CUDNN)
  add_library(lockstep_driverless SHARED driverless.cc)
  set_target_properties(lockstep_driverless PROPERTIES
    OUTPUT_NAME cuda SOVERSION 1 LIBRARY_OUTPUT_DIRECTORY driverless)
  lockstep_test(cudnn SOURCES cudnn_test.cc DEPS lockstep_cuda
    -Wl,--no-as-needed lockstep_driverless -Wl,--as-needed)
  # Where the toolkit has a cuDNN of its own, the pinned one is tested too.
  if(LOCKSTEP_PINNED_CUDNN AND NOT LOCKSTEP_CUDNN_LIBRARY MATCHES "^${LOCKSTEP_PINNED_CUDNN}")
    add_test(NAME PinnedCudnn COMMAND cudnn_test --gtest_filter=*/90:*/100)
    set_tests_properties(PinnedCudnn PROPERTIES
      LABELS cudnn_test ENVIRONMENT LD_LIBRARY_PATH=${LOCKSTEP_PINNED_CUDNN})
  endif()
endif()

# The same jobs twice: in bin/ on real GPUs, if there are any, and in emulated/,
# where a copy of `lockstep` finds the worker that is built on the harness.
lockstep_test(gpu_jobs
  SOURCES experts_job_test.cc distillation_jobs_test.cc gemma4_jobs_test.cc job_faults_test.cc jobs_test.cc pair_loss_jobs_test.cc ../end_to_end/command.cc
  DEPS lockstep_gpus)
add_dependencies(gpu_jobs_test lockstep)
if(TARGET lockstep_fake_nvml)
  set(emulated ${PROJECT_BINARY_DIR}/emulated)
  lockstep_cuda_worker(emulated-worker lockstep_emulated_cuda)
  add_executable(emulated_jobs_test $<TARGET_OBJECTS:gpu_jobs_test>)
  target_link_libraries(emulated_jobs_test PRIVATE lockstep_gpus lockstep_test_support
                                                   GTest::gtest_main)
  set_target_properties(emulated-worker emulated_jobs_test PROPERTIES
                        RUNTIME_OUTPUT_DIRECTORY ${emulated})
  add_custom_command(OUTPUT ${emulated}/lockstep DEPENDS lockstep lockstep-tables lockstep-worker VERBATIM
    COMMAND ${CMAKE_COMMAND} -E copy $<TARGET_FILE:lockstep> $<TARGET_FILE:lockstep-worker>
            $<TARGET_FILE:lockstep-tables> ${emulated})
  add_custom_target(emulated-lockstep DEPENDS ${emulated}/lockstep)
  add_dependencies(emulated_jobs_test emulated-lockstep emulated-worker lockstep_fake_nvml)
  gtest_discover_tests(emulated_jobs_test DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES
    TEST_PREFIX Emulated/ PROPERTIES LABELS emulated_jobs_test
    ENVIRONMENT LD_LIBRARY_PATH=$<TARGET_FILE_DIR:lockstep_fake_nvml>)
  add_dependencies(emulated_jobs_test emulated-attention-speed emulated-step-speed)
  lockstep_python_tests(bundle LOCKSTEP_FAKE_NVML=$<TARGET_FILE_DIR:lockstep_fake_nvml>)
  # It may have to install PyTorch, and then compiles two models.
  set_tests_properties(bundle.PyTorchStage PROPERTIES TIMEOUT 1200)
endif()
