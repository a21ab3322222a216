lockstep_library(plan
  SOURCES bucket_plan.cc head_split.cc
          memory_plan.cc parameter_layout.cc phase_sharing.cc workload.cc
  DEPS lockstep_config)
