if(NOT LOCKSTEP_HAVE_CUDA)
  return()
endif()
find_package(Boost CONFIG REQUIRED COMPONENTS context)

# Linked in place of cudart, cuBLASLt and NCCL.
lockstep_library(harness
  SOURCES device_memory.cc fake_machine.cc fiber.cc harness.cc lt_descriptors.cc
          lt_matmul.cc lt_problem.cc lt_product.cc nccl_algorithms.cc
          nccl_collective.cc nccl_communicator.cc nccl_transfers.cc peer_mesh.cc
          process_state.cc request_log.cc runtime_devices.cc runtime_launch.cc runtime_memory.cc
          simt_block.cc simt_mbarrier.cc simt_memory.cc simt_warp.cc simt_wgmma.cc
          streams.cc tensor_map.cc tile_product.cc work_queue.cc
  DEPS lockstep_cuda_headers absl::symbolize Boost::context Threads::Threads)
set_target_properties(lockstep_harness PROPERTIES UNITY_BUILD_BATCH_SIZE 0)
if(LOCKSTEP_SANITIZE)
  target_compile_options(lockstep_harness PRIVATE -O1)
else()
  target_compile_options(lockstep_harness PRIVATE -O2)
endif()

# lockstep_emulate(TARGET) compiles all of TARGET's sources, .cu files included,
# for the emulator. Call it in the folder that declares TARGET.
function(lockstep_emulate target)
  get_target_property(sources ${target} SOURCES)
  list(FILTER sources INCLUDE REGEX "\\.cu$")
  if(sources)
    set_source_files_properties(${sources} PROPERTIES LANGUAGE CXX)
  endif()
  # Kernels view shared memory as several types, and GCC lacks #pragma unroll.
  target_compile_options(${target} PRIVATE
    "SHELL:-include ${PROJECT_SOURCE_DIR}/tests/harness/simt_prelude.h"
    -fno-strict-aliasing -Wno-unknown-pragmas)
  target_link_libraries(${target} PUBLIC lockstep_harness)
endfunction()

lockstep_test(harness
  SOURCES cublaslt_test.cc nccl_test.cc runtime_test.cc simt_test.cu)

if(LOCKSTEP_NVML_INCLUDE)
  # Put $<TARGET_FILE_DIR:lockstep_fake_nvml> on LD_LIBRARY_PATH to use it.
  add_library(lockstep_fake_nvml SHARED fake_machine.cc nvml.cc nvml_abi.cc)
  target_include_directories(lockstep_fake_nvml SYSTEM PUBLIC ${LOCKSTEP_NVML_INCLUDE})
  set_target_properties(lockstep_fake_nvml PROPERTIES
    OUTPUT_NAME nvidia-ml SOVERSION 1 LIBRARY_OUTPUT_DIRECTORY nvml)
  target_sources(harness_test PRIVATE nvml_test.cc)
  target_link_libraries(harness_test PRIVATE lockstep_fake_nvml)
endif()
lockstep_emulate(harness_test)
