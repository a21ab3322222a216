# Messages and gRPC stubs are separate libraries, so that only the files that
# serve or call RPCs pay for gRPC's headers.
set(message_protos v1/model_shape v1/job_key v1/job_spec v1/job v1/plan v1/diagnosis
                   internal/storage internal/worker_task internal/worker_report
                   internal/telemetry v1/rollout internal/policy_steps
                   internal/agent_messages internal/cluster_state internal/uploads)
set(service_protos v1/job_service internal/cluster_service)
set(generated ${PROJECT_BINARY_DIR}/generated)
file(MAKE_DIRECTORY ${generated})

set(all_protos ${message_protos} ${service_protos})
list(TRANSFORM all_protos REPLACE "(.+)" "lockstep/\\1.proto" OUTPUT_VARIABLE inputs)
list(TRANSFORM all_protos REPLACE "(.+)" "${generated}/lockstep/\\1.pb.cc"
     OUTPUT_VARIABLE message_sources)
list(TRANSFORM service_protos REPLACE "(.+)" "lockstep/\\1.proto"
     OUTPUT_VARIABLE service_inputs)
list(TRANSFORM service_protos REPLACE "(.+)" "${generated}/lockstep/\\1.grpc.pb.cc"
     OUTPUT_VARIABLE service_sources)
set(headers ${message_sources} ${service_sources})
list(TRANSFORM headers REPLACE "\\.cc$" ".h")

add_custom_command(
  OUTPUT ${message_sources} ${service_sources} ${headers}
  COMMAND protobuf::protoc --cpp_out=${generated} ${inputs}
  COMMAND protobuf::protoc --grpc_out=${generated} ${service_inputs}
          --plugin=protoc-gen-grpc=$<TARGET_FILE:gRPC::grpc_cpp_plugin>
  DEPENDS ${inputs}
  WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}
  VERBATIM)

set(health ${generated}/grpc/health/v1/health.pb)
add_custom_command(
  OUTPUT ${health}.cc ${health}.h
  COMMAND protobuf::protoc --cpp_out=${generated} grpc/health/v1/health.proto
  DEPENDS grpc/health/v1/health.proto
  WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}
  VERBATIM)
list(APPEND service_sources ${health}.cc)

lockstep_library(messages SOURCES ${message_sources} endpoint.cc message_io.cc struct_json.cc
                 DEPS lockstep_base protobuf::libprotobuf)
target_include_directories(lockstep_messages SYSTEM PUBLIC ${generated})
lockstep_library(services SOURCES ${service_sources} rpc.cc transfer.cc
                 DEPS lockstep_messages absl::synchronization gRPC::grpc++)
# Generated code is slow to optimise, and under a sanitizer not worth it.
set(level -O1)
if(LOCKSTEP_SANITIZE)
  set(level -O0)
endif()
set_source_files_properties(${message_sources} ${service_sources}
                            PROPERTIES COMPILE_OPTIONS "-w;${level}")
