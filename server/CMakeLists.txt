# The coordinator's logic, with no I/O, clock or gRPC.
lockstep_library(cluster SOURCES coordinator/cluster.cc coordinator/placement.cc
                 DEPS lockstep_messages)

lockstep_library(gpus SOURCES agent/gpus.cc agent/nvml.cc
                 DEPS lockstep_messages ${CMAKE_DL_LIBS})
target_compile_definitions(lockstep_gpus PRIVATE LOCKSTEP_CUDA_MAJOR=${LOCKSTEP_CUDA_MAJOR})

lockstep_library(server
  SOURCES agent/agent.cc agent/worker_process.cc coordinator/cluster_service.cc
          coordinator/coordinator.cc coordinator/job_service.cc
          coordinator/server.cc
  DEPS lockstep_cluster lockstep_config lockstep_gpus lockstep_services
       gRPC::grpc++_reflection)
target_compile_definitions(lockstep_server PUBLIC
  "LOCKSTEP_VERSION=\"${PROJECT_VERSION}\"")
