foreach(folder chat jinja records rollouts tables tokenizer)
  add_subdirectory(${folder})
endforeach()

# From tokens on disk to batches.
lockstep_library(batches
  SOURCES batch_loader.cc batch_packer.cc dataset.cc record_layout.cc token_file.cc token_shard.cc
          token_stream.cc
  DEPS lockstep_base)

# From users' files to tokens on disk.
lockstep_library(data
  SOURCES cache_entry.cc cache_pruning.cc corpus_encoder.cc finding_log.cc first_records.cc
          job_data.cc job_length.cc job_size.cc open_source.cc record_encoder.cc shard_writer.cc
          source_settings.cc teacher_vocabulary.cc text_codec.cc token_cache.cc validation_split.cc
  DEPS lockstep_batches lockstep_chat lockstep_messages lockstep_records
       lockstep_tokenizer)
