lockstep_library(config
  SOURCES adaptation.cc data_files.cc dataset_folder.cc dataset_layout.cc distillation.cc
          experts.cc foreign_keys.cc hub_dataset.cc job_file.cc lora_options.cc
          branch.cc defaults.cc policy.cc precision.cc resolve.cc sources.cc spec_fields.cc sweep.cc yaml_document.cc
          spec_paths.cc yaml_struct.cc
  DEPS lockstep_hub lockstep_model lockstep_output PkgConfig::yaml_cpp absl::strings)
