lockstep_test(end_to_end
  SOURCES adapter_test.cc bad_input_test.cc batch_shape_test.cc cluster_test.cc command.cc
          context_parallel_test.cc data_test.cc faithful_run_test.cc fp8_test.cc
          preference_test.cc resume_test.cc stored_job_test.cc training_test.cc
  DEPS lockstep_reference lockstep_inference)
add_dependencies(end_to_end_test lockstep)
