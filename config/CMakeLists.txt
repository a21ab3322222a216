lockstep_library(config
  SOURCES hf_config.cc job_file.cc memory_plan.cc parameter_layout.cc presets.cc
          resolve.cc spec_fields.cc
  DEPS lockstep_messages PkgConfig::yaml_cpp absl::strings)
