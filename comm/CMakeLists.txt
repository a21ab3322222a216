lockstep_library(comm
  SOURCES bucket_reducer.cc communication_lane.cc gloo_communicator.cc
  DEPS lockstep_kernels gloo)
set_source_files_properties(gloo_communicator.cc PROPERTIES COMPILE_OPTIONS -O3)
