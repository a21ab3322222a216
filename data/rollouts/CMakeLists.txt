lockstep_library(rollouts
  SOURCES rollout.cc rollout_file.cc rollout_packer.cc
  DEPS lockstep_messages lockstep_records)
