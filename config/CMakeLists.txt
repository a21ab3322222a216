lockstep_library(config
  SOURCES adaptation.cc data_files.cc dataset_layout.cc foreign_keys.cc hub_dataset.cc job_file.cc
          output_record.cc precision.cc resolve.cc sources.cc spec_fields.cc yaml_document.cc
          yaml_struct.cc
  DEPS lockstep_hub lockstep_model PkgConfig::yaml_cpp absl::strings)
