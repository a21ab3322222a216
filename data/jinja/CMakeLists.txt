# Files are compiled together only if they mean the same by `Kind`.
set(value_sources builtins.cc call_arguments.cc operators.cc order_filters.cc python_string.cc
                  text_filters.cc value.cc value_parser.cc value_printer.cc)
set(node_sources interpreter.cc parser.cc)

lockstep_library(jinja SOURCES lexer.cc ${node_sources} ${value_sources} DEPS lockstep_base)
set_target_properties(lockstep_jinja PROPERTIES UNITY_BUILD_MODE GROUP)
set_source_files_properties(${value_sources} PROPERTIES UNITY_GROUP values)
set_source_files_properties(${node_sources} PROPERTIES UNITY_GROUP nodes)
