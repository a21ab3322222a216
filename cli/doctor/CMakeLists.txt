lockstep_library(doctor
  SOURCES cuda_libraries.cc gpu_checks.cc nccl_checks.cc
          network_checks.cc peer_access.cc route.cc survey.cc
  DEPS lockstep_gpus)
target_sources(lockstep PRIVATE doctor_command.cc)
target_link_libraries(lockstep PRIVATE lockstep_doctor)
