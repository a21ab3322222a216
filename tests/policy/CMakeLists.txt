lockstep_test(rollouts SOURCES rollout_test.cc rollout_packer_test.cc DEPS lockstep_rollouts)
