lockstep_test(base SOURCES base_test.cc folder_entry_test.cc layering_test.cc DEPS lockstep_base)
