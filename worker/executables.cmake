add_executable(lockstep-worker cpu_backend.cc)
target_link_libraries(lockstep-worker PRIVATE lockstep_cpu lockstep_worker)
