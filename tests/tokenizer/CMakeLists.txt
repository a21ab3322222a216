lockstep_test(tokenizer SOURCES tokenizer_test.cc DEPS lockstep_tokenizer)

add_executable(tokenizer-ids ../peer/tokenizer_ids.cc)
target_link_libraries(tokenizer-ids PRIVATE lockstep_tokenizer)
