# Below the engine, which cuts its arena as this says.
lockstep_library(memory_plan
  SOURCES bucket_plan.cc memory_plan.cc parameter_layout.cc workload.cc
  DEPS lockstep_config)

# Above the engine's layers, whose ops it counts.
lockstep_library(plan
  SOURCES disk_plan.cc fit.cc hardware.cc layout_choice.cc remedy.cc step_model.cc step_ops.cc
  DEPS lockstep_layers)
