#include "data/tokenizer/byte_tokenizer.h"

#include "data/tokenizer/characters.h"

namespace lockstep {

std::string ByteTokenizerJson() {
  // A special token takes the id of the vocabulary entry that is spelled like
  // it. NUL's usual spelling is "Ā", which would make that letter end a text.
  std::string vocab = R"("\u0000": 0)";
  for (int byte = 1; byte < 256; ++byte) {
    vocab += byte == '"' || byte == '\\' ? ",\n      \"\\" : ",\n      \"";
    vocab += SpellBytes(std::string(1, static_cast<char>(byte)));
    vocab += "\": " + std::to_string(byte);
  }
  return R"({
  "version": "1.0",
  "truncation": null,
  "padding": null,
  "added_tokens": [
    {"id": 0, "content": "\u0000", "single_word": false, "lstrip": false,
     "rstrip": false, "normalized": false, "special": true}
  ],
  "normalizer": null,
  "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": false,
                    "trim_offsets": false, "use_regex": false},
  "post_processor": null,
  "decoder": {"type": "ByteLevel", "add_prefix_space": false,
              "trim_offsets": false, "use_regex": false},
  "model": {
    "type": "BPE",
    "merges": [],
    "vocab": {
      )" +
         vocab + "\n    }\n  }\n}\n";
}

std::string ByteTokenizerConfigJson() {
  // The nulls keep transformers from adding a class's default tokens as id 256.
  return R"({
  "tokenizer_class": "PreTrainedTokenizerFast",
  "bos_token": null,
  "eos_token": "\u0000",
  "pad_token": null,
  "unk_token": null,
  "add_prefix_space": false,
  "clean_up_tokenization_spaces": false
}
)";
}

}  // namespace lockstep
