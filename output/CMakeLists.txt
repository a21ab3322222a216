lockstep_library(output
  SOURCES checkpoint_folders.cc exports.cc folder_owners.cc metrics_lines.cc output_layout.cc
          output_record.cc policy_steps.cc saved_job.cc validation_history.cc
  DEPS lockstep_messages)
