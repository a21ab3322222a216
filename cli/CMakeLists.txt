add_executable(lockstep account_commands.cc client.cc compare_command.cc
               credentials_command.cc data_commands.cc diagnosis_commands.cc
               ending_commands.cc inference_commands.cc job_selection.cc step_command.cc sweep_command.cc
               job_commands.cc local_devices.cc local_sizing.cc main.cc monitoring.cc plan_command.cc
               progress.cc run_command.cc server_commands.cc terminal.cc)
target_link_libraries(lockstep PRIVATE lockstep_data lockstep_server lockstep_store CLI11::CLI11)
# CLI11 is slow to optimise, and parses one line.
set_source_files_properties(main.cc PROPERTIES COMPILE_OPTIONS -O0)
add_dependencies(lockstep lockstep-aws-credentials lockstep-tables lockstep-worker)
add_subdirectory(completion)
add_subdirectory(doctor)
add_subdirectory(slurm)
add_subdirectory(transfer)
