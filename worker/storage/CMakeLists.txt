lockstep_library(storage
  SOURCES checkpoint/checkpoint.cc checkpoint/checkpoint_saver.cc checkpoint/replica_check.cc
          hugging_face/export_files.cc hugging_face/hf_export.cc hugging_face/hf_weights.cc
          hugging_face/merged_parameters.cc hugging_face/stored_order.cc
          hugging_face/tensor_reader.cc
          hugging_face/starting_weights.cc export_command.cc gap_file.cc job_exports.cc
          job_identity.cc kept_model.cc kernel_choices.cc metrics/append_log.cc
          metrics/bucket_log.cc
          metrics/metrics_file.cc metrics/tensorboard_events.cc output_folder.cc
          reading_change.cc
  DEPS lockstep_control lockstep_data lockstep_engine lockstep_store)
set_source_files_properties(hugging_face/merged_parameters.cc PROPERTIES COMPILE_OPTIONS -O3)
