lockstep_library(ceilings SOURCES cpu_ceilings.cc DEPS lockstep_cpu)
target_compile_options(lockstep_ceilings PRIVATE -O3)
add_executable(cpu-ceilings ceilings_main.cc)
target_link_libraries(cpu-ceilings PRIVATE lockstep_ceilings)

lockstep_library(lone_step SOURCES lone_step.cc op_cost.cc timing_device.cc DEPS lockstep_engine)

add_library(step_speed OBJECT step_speed.cc)
target_link_libraries(step_speed PUBLIC lockstep_ceilings lockstep_gpus lockstep_lone_step)
add_executable(step-speed)
target_link_libraries(step-speed PRIVATE step_speed lockstep_cpu_backend)

if(LOCKSTEP_HAVE_CUDA)
  add_executable(step-speed-cuda)
  target_link_libraries(step-speed-cuda PRIVATE step_speed lockstep_cuda_backend lockstep_cuda)

  add_library(attention_speed OBJECT attention_speed.cc delta_rule_speed.cc)
  target_link_libraries(attention_speed PUBLIC lockstep_cuda_host)
  add_executable(attention-speed-cuda)
  target_link_libraries(attention-speed-cuda PRIVATE attention_speed lockstep_cuda)

  # For trying the bundle's check on the harness.
  add_executable(emulated-step-speed)
  target_link_libraries(emulated-step-speed PRIVATE step_speed lockstep_cuda_backend lockstep_emulated_cuda)
  add_executable(emulated-attention-speed)
  target_link_libraries(emulated-attention-speed PRIVATE attention_speed lockstep_emulated_cuda)
  foreach(name step-speed attention-speed)
    set_target_properties(emulated-${name} PROPERTIES
      OUTPUT_NAME ${name}-cuda RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/emulated)
  endforeach()

  lockstep_library(attention_replay SOURCES attention_replay.cc DEPS lockstep_cuda_headers lockstep_kernels)

  add_executable(gpu-census gpu_census.cc launch_recorder.cc)
  target_link_libraries(gpu-census PRIVATE lockstep_attention_replay lockstep_lone_step lockstep_cuda_kernels)
  target_compile_options(gpu-census PRIVATE -O0)
  get_target_property(objects lockstep_cuda_kernels CUDA_OBJECTS)
  list(JOIN objects | objects)
  target_compile_definitions(gpu-census PRIVATE "LOCKSTEP_CUDA_OBJECTS=\"${objects}\"")
  foreach(call __cudaRegisterFunction cudaFuncSetAttribute cudaLaunchKernelExC
               cudaGetDriverEntryPointByVersion cudaMemset2DAsync cudaMemsetAsync)
    target_link_options(gpu-census PRIVATE LINKER:--wrap=${call})
  endforeach()
endif()
