lockstep_library(diagnosis
  SOURCES diagnosis/check_network.cc diagnosis/check_ranks.cc
          diagnosis/check_step_loop.cc diagnosis/diagnose.cc diagnosis/inquiry.cc
          diagnosis/observations.cc diagnosis/performance.cc diagnosis/step_table.cc
  DEPS lockstep_fit lockstep_messages)

# The coordinator's logic, with no I/O, clock or gRPC.
lockstep_library(cluster
  SOURCES cluster/cluster.cc cluster/fair_share.cc cluster/gang_launcher.cc
          cluster/gang_supervisor.cc cluster/hang_detector.cc cluster/job_fit.cc
          cluster/job_mover.cc cluster/job_observer.cc cluster/job_table.cc
          cluster/membership.cc cluster/node_table.cc cluster/output_needs.cc
          cluster/placement.cc cluster/policy.cc
          cluster/price_list.cc cluster/quarantine.cc
          cluster/scheduler.cc cluster/transition.cc cluster/usage_ledger.cc
          cluster/usage_meter.cc cluster/user_policy.cc
  DEPS lockstep_diagnosis)

lockstep_library(access
  SOURCES access/access.cc access/credentials.cc access/local_users.cc
          access/policy_file.cc access/socket_owner.cc access/token_folder.cc
  DEPS lockstep_cluster OpenSSL::Crypto)

lockstep_library(tracking
  SOURCES tracking/mlflow_client.cc tracking/mlflow_run.cc
          tracking/mlflow_settings.cc tracking/mlflow_tracker.cc
  DEPS lockstep_config)

lockstep_library(uploads
  SOURCES uploads/export_sender.cc uploads/path_mapping.cc uploads/user_storage.cc
  DEPS lockstep_config lockstep_services lockstep_store)

lockstep_library(gpus
  SOURCES agent/gpu_hardware.cc agent/gpu_sensors.cc agent/gpus.cc agent/infiniband.cc
          agent/nvml.cc agent/power_limit.cc agent/telemetry_sampler.cc
  DEPS lockstep_messages ${CMAKE_DL_LIBS})
target_compile_definitions(lockstep_gpus PRIVATE LOCKSTEP_CUDA_MAJOR=${LOCKSTEP_CUDA_MAJOR})

set(page_literals "")
foreach(file index.html chart.js elements.js page.js page.css)
  set(from ${CMAKE_CURRENT_SOURCE_DIR}/monitor/page/${file})
  set(to ${CMAKE_CURRENT_BINARY_DIR}/page/${file}.inc)
  add_custom_command(OUTPUT ${to} DEPENDS ${from} monitor/embed.cmake VERBATIM
    COMMAND ${CMAKE_COMMAND} -DFROM=${from} -DTO=${to}
            -P ${CMAKE_CURRENT_SOURCE_DIR}/monitor/embed.cmake)
  list(APPEND page_literals ${to})
endforeach()

# What watches a coordinator or an agent from outside.
lockstep_library(monitor
  SOURCES monitor/cluster_metrics.cc
          monitor/connection_limiter.cc monitor/http_server.cc
          monitor/metric_set.cc monitor/monitor_server.cc monitor/node_metrics.cc
          monitor/page_files.cc monitor/rpc_metrics.cc
          monitor/service_notifier.cc monitor/trace_format.cc ${page_literals}
  DEPS lockstep_access PkgConfig::microhttpd PkgConfig::prometheus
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
          coordinator/access_watcher.cc
          coordinator/branch_holds.cc coordinator/cluster_service.cc coordinator/coordinator.cc
          coordinator/database.cc coordinator/deferred_resolver.cc
          coordinator/job_admission.cc coordinator/job_api.cc
          coordinator/job_histories.cc coordinator/job_service.cc
          coordinator/local_gate.cc coordinator/output_check.cc coordinator/redaction.cc
          coordinator/page_routes.cc coordinator/rendezvous_table.cc
          coordinator/rollout_relay.cc coordinator/step_api.cc
          coordinator/download_api.cc coordinator/storage_api.cc
          coordinator/server.cc coordinator/store.cc coordinator/trace_collector.cc
  DEPS lockstep_cluster lockstep_data lockstep_gpus lockstep_monitor lockstep_services
       lockstep_rollouts lockstep_tracking lockstep_uploads
       gRPC::grpc++_reflection SQLite::SQLite3)
