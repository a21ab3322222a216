lockstep_test(data SOURCES data_test.cc lost_parts_test.cc record_fate_test.cc DEPS lockstep_data)
lockstep_python_tests(datasets)
