lockstep_library(chat
  SOURCES builtins.cc chat_template.cc interpreter.cc lexer.cc
          named_templates.cc operators.cc parser.cc python_string.cc
          turn_layout.cc value.cc value_parser.cc value_printer.cc
  DEPS lockstep_base)
# Each stage has its own `Kind`, and these files are light to compile alone.
set_target_properties(lockstep_chat PROPERTIES UNITY_BUILD OFF)
