lockstep_test(chat SOURCES channels_test.cc chat_template_test.cc inline_results_test.cc
              DEPS lockstep_chat)

# For tests/peer/compare_chat_templates.py.
add_executable(render_chat render_chat.cc)
target_link_libraries(render_chat PRIVATE lockstep_chat)
