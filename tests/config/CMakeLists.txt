lockstep_test(config SOURCES config_test.cc DEPS lockstep_config)
