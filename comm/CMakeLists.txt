lockstep_library(comm
  SOURCES bucket_reducer.cc communication_lane.cc gang_addresses.cc gloo_communicator.cc gloo_transport.cc
          socket_mesh.cc timed_stream.cc
  DEPS lockstep_kernels gloo)
set_source_files_properties(gloo_communicator.cc PROPERTIES COMPILE_OPTIONS -O3)

if(LOCKSTEP_HAVE_CUDA)
  lockstep_library(nccl SOURCES nccl_communicator.cc DEPS lockstep_comm lockstep_cuda_host)
endif()
