lockstep_library(config
  SOURCES bucket_plan.cc data_files.cc fit.cc hardware.cc hf_config.cc job_file.cc memory_plan.cc
          output_record.cc parameter_layout.cc presets.cc resolve.cc spec_fields.cc step_model.cc
          yaml_document.cc yaml_struct.cc
  DEPS lockstep_hub lockstep_messages PkgConfig::yaml_cpp absl::strings)
