lockstep_library(self_test SOURCES self_test.cc DEPS lockstep_fit lockstep_conformance)
target_link_libraries(lockstep_worker PUBLIC lockstep_self_test)

lockstep_library(cpu_backend SOURCES cpu_backend.cc
                 DEPS lockstep_comm lockstep_cpu lockstep_messages)
add_executable(lockstep-worker $<TARGET_OBJECTS:lockstep_cpu_backend>)
target_link_libraries(lockstep-worker PRIVATE lockstep_worker lockstep_cpu_backend)
install(TARGETS lockstep-worker)

if(NOT LOCKSTEP_HAVE_CUDA)
  return()
endif()
lockstep_library(cuda_backend
  SOURCES cuda/attention_choice.cc cuda/attention_benchmark.cc cuda/checked_matmuls.cc
          cuda/cuda_backend.cc cuda/dropout_trial.cc cuda/fp8_outputs.cc cuda/fusion_trial.cc
          cuda/delta_rule_trial.cc cuda/grouped_check.cc cuda/grouped_choice.cc
          cuda/job_matmuls.cc cuda/kernel_trial.cc cuda/known_matmuls.cc
          cuda/matmul_check.cc cuda/matmul_choice.cc cuda/numa.cc cuda/stale_choices.cc
  DEPS lockstep_engine lockstep_nccl lockstep_self_test)

# lockstep_cuda_worker(NAME LIBRARY...) links it with kernels and NVIDIA's
# libraries, or with stand-ins for them.
function(lockstep_cuda_worker name)
  add_executable(${name} $<TARGET_OBJECTS:lockstep_cuda_backend>)
  target_link_libraries(${name} PRIVATE lockstep_worker lockstep_cuda_backend ${ARGN})
  set_target_properties(${name} PROPERTIES OUTPUT_NAME lockstep-worker-cuda)
endfunction()

lockstep_cuda_worker(lockstep-worker-cuda lockstep_cuda)
set_target_properties(lockstep-worker-cuda PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
install(TARGETS lockstep-worker-cuda COMPONENT cuda)
