# Files are compiled together only if they mean the same by `Kind`.
set(value_sources builtins.cc call_arguments.cc operators.cc order_filters.cc python_string.cc
                  text_filters.cc tool_arguments.cc value.cc value_parser.cc value_printer.cc
                  word_match.cc)
set(node_sources chat_template.cc interpreter.cc named_templates.cc parser.cc part_check.cc
                 template_files.cc template_program.cc turn_layout.cc)

lockstep_library(chat SOURCES lexer.cc ${node_sources} ${value_sources} DEPS lockstep_base)
set_target_properties(lockstep_chat PROPERTIES UNITY_BUILD_MODE GROUP)
set_source_files_properties(${value_sources} PROPERTIES UNITY_GROUP values)
set_source_files_properties(${node_sources} PROPERTIES UNITY_GROUP nodes)
