# Above the engine's layers, whose ops it counts.
lockstep_library(fit
  SOURCES disk_plan.cc fit.cc hardware.cc layout_choice.cc remedy.cc step_model.cc step_ops.cc
  DEPS lockstep_layers)
