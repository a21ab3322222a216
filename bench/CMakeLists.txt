add_executable(matmul-speed matmul_speed.cc)
target_link_libraries(matmul-speed PRIVATE lockstep_cpu)

add_executable(tokenizer-speed tokenizer_speed.cc)
target_link_libraries(tokenizer-speed PRIVATE lockstep_tokenizer)
