add_library(step_speed OBJECT step_speed.cc timing_device.cc)
target_link_libraries(step_speed PUBLIC lockstep_engine lockstep_gpus)

add_executable(step-speed)
target_link_libraries(step-speed PRIVATE step_speed lockstep_cpu_backend)
if(LOCKSTEP_HAVE_CUDA)
  add_executable(step-speed-cuda)
  target_link_libraries(step-speed-cuda PRIVATE step_speed lockstep_cuda_backend lockstep_cuda)
endif()
