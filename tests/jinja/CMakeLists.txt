lockstep_test(jinja SOURCES interpreter_test.cc DEPS lockstep_jinja)
