add_executable(fake_worker fake_worker.cc)
target_link_libraries(fake_worker PRIVATE lockstep_messages)

lockstep_test(agent SOURCES agent_test.cc DEPS lockstep_server ${LOCKSTEP_RPC_TEST_DEPS})
add_dependencies(agent_test fake_worker)

# An agent starts the `lockstep-worker` that lies beside it.
set_target_properties(fake_worker PROPERTIES OUTPUT_NAME lockstep-worker)
set_target_properties(agent_test fake_worker PROPERTIES
  RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
