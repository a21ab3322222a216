lockstep_library(diagnosis
  SOURCES diagnosis/check_network.cc diagnosis/check_ranks.cc
          diagnosis/check_step_loop.cc diagnosis/diagnose.cc diagnosis/inquiry.cc
          diagnosis/observations.cc diagnosis/performance.cc diagnosis/step_table.cc
  DEPS lockstep_plan lockstep_messages)

# The coordinator's logic, with no I/O, clock or gRPC.
lockstep_library(cluster
  SOURCES coordinator/cluster.cc coordinator/cluster_attempts.cc
          coordinator/cluster_diagnosis.cc coordinator/cluster_nodes.cc
          coordinator/hang_detector.cc coordinator/job_fit.cc
          coordinator/node_table.cc coordinator/placement.cc
          coordinator/price_list.cc coordinator/scheduler.cc
          coordinator/usage_meter.cc
  DEPS lockstep_diagnosis)

lockstep_library(gpus
  SOURCES agent/gpu_sensors.cc agent/gpus.cc agent/infiniband.cc agent/nvml.cc
          agent/power_limit.cc agent/telemetry_sampler.cc
  DEPS lockstep_messages ${CMAKE_DL_LIBS})
target_compile_definitions(lockstep_gpus PRIVATE LOCKSTEP_CUDA_MAJOR=${LOCKSTEP_CUDA_MAJOR})

set(page_literals "")
foreach(file index.html page.js page.css)
  set(from ${CMAKE_CURRENT_SOURCE_DIR}/monitor/page/${file})
  set(to ${CMAKE_CURRENT_BINARY_DIR}/page/${file}.inc)
  add_custom_command(OUTPUT ${to} DEPENDS ${from} monitor/embed.cmake VERBATIM
    COMMAND ${CMAKE_COMMAND} -DFROM=${from} -DTO=${to}
            -P ${CMAKE_CURRENT_SOURCE_DIR}/monitor/embed.cmake)
  list(APPEND page_literals ${to})
endforeach()

# What watches a coordinator or an agent from outside.
lockstep_library(monitor
  SOURCES coordinator/access.cc monitor/cluster_metrics.cc
          monitor/connection_limiter.cc monitor/http_server.cc
          monitor/metric_set.cc monitor/monitor_server.cc monitor/node_metrics.cc
          monitor/page_files.cc monitor/rpc_metrics.cc
          monitor/service_notifier.cc monitor/trace_format.cc ${page_literals}
  DEPS lockstep_cluster OpenSSL::Crypto PkgConfig::microhttpd PkgConfig::prometheus
       PkgConfig::systemd)
target_include_directories(lockstep_monitor PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
target_compile_definitions(lockstep_monitor PUBLIC
  "LOCKSTEP_VERSION=\"${PROJECT_VERSION}\"")
# The linter builds this target, and needs the literals too.
add_custom_target(page_literals DEPENDS ${page_literals})
add_dependencies(lockstep_services page_literals)
add_dependencies(lockstep_monitor page_literals)

lockstep_library(server
  SOURCES agent/agent.cc agent/outbox.cc agent/worker_process.cc
          agent/worker_set.cc
          coordinator/cluster_service.cc coordinator/coordinator.cc
          coordinator/coordinator_api.cc coordinator/coordinator_monitoring.cc
          coordinator/credentials.cc
          coordinator/database.cc coordinator/job_admission.cc coordinator/job_service.cc
          coordinator/rendezvous_table.cc coordinator/server.cc
          coordinator/store.cc monitor/page_routes.cc
  DEPS lockstep_cluster lockstep_data lockstep_gpus lockstep_monitor lockstep_services
       gRPC::grpc++_reflection SQLite::SQLite3)
