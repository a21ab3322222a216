lockstep_library(chat
  SOURCES chat_template.cc named_templates.cc part_check.cc reasoning_field.cc template_files.cc
          template_program.cc tool_arguments.cc turn_layout.cc word_match.cc
  DEPS lockstep_jinja)
