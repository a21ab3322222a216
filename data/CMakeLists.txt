foreach(folder chat records tokenizer)
  add_subdirectory(${folder})
endforeach()

# From tokens on disk to batches.
lockstep_library(batches
  SOURCES batch_loader.cc dataset.cc token_file.cc token_stream.cc
  DEPS lockstep_base)

# From users' files to tokens on disk.
lockstep_library(data
  SOURCES corpus_encoder.cc example_packer.cc job_data.cc shard_writer.cc
          text_codec.cc
          token_cache.cc
  DEPS lockstep_batches lockstep_chat lockstep_messages lockstep_records
       lockstep_tokenizer)
