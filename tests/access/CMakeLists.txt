lockstep_test(sockets SOURCES sockets_test.cc DEPS lockstep_access lockstep_comm)
lockstep_python_tests(access)
