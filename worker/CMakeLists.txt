add_subdirectory(engine)
add_subdirectory(control)
add_subdirectory(storage)
add_subdirectory(inference)

# A worker, but for its back end.
lockstep_library(worker
  SOURCES attempt.cc coordinator_link.cc gang.cc gang_output.cc gpu_readiness.cc
          disk_check.cc final_exports.cc job_inputs.cc job_sizing.cc
          main.cc outcome.cc reference_gaps.cc run_notices.cc step_tracer.cc training_loop.cc
          policy/policy_stepper.cc policy/rollout_inbox.cc policy/weight_publisher.cc
          untrained_tokens.cc validation.cc
  DEPS lockstep_inference lockstep_rollouts)

include(executables.cmake)
