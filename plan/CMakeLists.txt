lockstep_library(plan
  SOURCES bucket_plan.cc fit.cc hardware.cc layout_choice.cc memory_plan.cc parameter_layout.cc
          remedy.cc step_model.cc workload.cc
  DEPS lockstep_config)
