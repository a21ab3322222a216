// The tokenizer that needs no files: 256 ids, each the value of its byte. NUL,
// id 0, is the end of text.
#pragma once

#include <string>

namespace lockstep {

// The contents of its tokenizer.json and its tokenizer_config.json.
std::string ByteTokenizerJson();
std::string ByteTokenizerConfigJson();

}  // namespace lockstep
