lockstep_test(config SOURCES adaptation_test.cc config_test.cc context_plan_test.cc
              long_plan_test.cc
                             step_model_test.cc step_ops_test.cc
              DEPS lockstep_fit)
