// Adding tokens to a tokenizer's files, as transformers' add_tokens would.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "base/status.h"

namespace lockstep {

struct NewTokens {
  int32_t first_id = 0;
  std::vector<std::string> contents;
};

// The text of a tokenizer's file with the tokens added, if that file lists
// added tokens: tokenizer.json, tokenizer_config.json or added_tokens.json.
absl::StatusOr<std::string> WithNewTokens(const NewTokens& tokens,
                                          const std::string& path,
                                          std::string text);

}  // namespace lockstep
