lockstep_test(tokenizer SOURCES tokenizer_test.cc DEPS lockstep_tokenizer)

add_executable(tokenizer-ids ../peer/tokenizer_ids.cc)
target_link_libraries(tokenizer-ids PRIVATE lockstep_tokenizer)

add_executable(tokenizer-speed ${PROJECT_SOURCE_DIR}/bench/tokenizer_speed.cc)
target_link_libraries(tokenizer-speed PRIVATE lockstep_tokenizer)
target_compile_options(tokenizer-speed PRIVATE -O2)
