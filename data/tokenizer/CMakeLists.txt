lockstep_library(tokenizer
  SOURCES added_tokens.cc bpe.cc byte_tokenizer.cc characters.cc encoder.cc
          new_tokens.cc normalizer.cc regex_syntax.cc safe_cut.cc splitter.cc tokenizer.cc
          tokenizer_json.cc word_pattern.cc
  DEPS lockstep_base PkgConfig::pcre2 PkgConfig::utf8proc)
