lockstep_test(safetensors SOURCES safetensors_test.cc DEPS lockstep_safetensors)
lockstep_test(step_loop SOURCES context_parallel_test.cc policy_step_test.cc step_loop_test.cc
              DEPS lockstep_cpu lockstep_engine)
lockstep_test(worker SOURCES model_test.cc overlap_test.cc storage_test.cc
              DEPS lockstep_cpu lockstep_reference lockstep_storage)
