lockstep_library(tokenizer
  SOURCES added_tokens.cc bpe.cc byte_tokenizer.cc characters.cc encoder.cc
          new_tokens.cc normalizer.cc safe_cut.cc tokenizer.cc tokenizer_json.cc
          word_pattern.cc
  DEPS lockstep_base PkgConfig::utf8proc)
