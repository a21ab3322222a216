lockstep_test(server SOURCES state_machine_test.cc DEPS lockstep_cluster)
