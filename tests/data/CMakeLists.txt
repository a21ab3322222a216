lockstep_test(data SOURCES data_test.cc DEPS lockstep_data)
