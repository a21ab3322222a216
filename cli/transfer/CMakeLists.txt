target_sources(lockstep PRIVATE download_command.cc local_files.cc transfer_progress.cc
               upload.cc)
