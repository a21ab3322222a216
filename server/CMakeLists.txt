# The coordinator's logic, with no I/O, clock or gRPC.
lockstep_library(cluster
  SOURCES coordinator/cluster.cc coordinator/cluster_attempts.cc
          coordinator/cluster_nodes.cc coordinator/hang_detector.cc
          coordinator/job_fit.cc coordinator/node_table.cc
          coordinator/placement.cc coordinator/scheduler.cc
  DEPS lockstep_config lockstep_messages)

lockstep_library(gpus SOURCES agent/gpus.cc agent/nvml.cc
                 DEPS lockstep_messages ${CMAKE_DL_LIBS})
target_compile_definitions(lockstep_gpus PRIVATE LOCKSTEP_CUDA_MAJOR=${LOCKSTEP_CUDA_MAJOR})

lockstep_library(server
  SOURCES agent/agent.cc agent/outbox.cc agent/worker_process.cc
          agent/worker_set.cc coordinator/access.cc
          coordinator/cluster_service.cc coordinator/coordinator.cc
          coordinator/coordinator_api.cc coordinator/credentials.cc
          coordinator/database.cc coordinator/job_service.cc
          coordinator/rendezvous_table.cc coordinator/server.cc
          coordinator/store.cc
  DEPS lockstep_cluster lockstep_gpus lockstep_services gRPC::grpc++_reflection
       OpenSSL::Crypto SQLite::SQLite3)
target_compile_definitions(lockstep_server PUBLIC
  "LOCKSTEP_VERSION=\"${PROJECT_VERSION}\"")
