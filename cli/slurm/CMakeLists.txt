target_sources(lockstep PRIVATE allocation.cc slurm_step.cc step_credentials.cc)
