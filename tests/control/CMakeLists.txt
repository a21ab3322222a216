lockstep_test(control SOURCES control_test.cc DEPS lockstep_control)
