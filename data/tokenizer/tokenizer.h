// Text to token ids and back, with the ids that Hugging Face's `tokenizers`
// gives for the same tokenizer.json. docs/tokenizers.md lists what is read.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/status.h"
#include "data/tokenizer/new_tokens.h"

namespace lockstep {

struct Pipeline;

// Threading: immutable, so any number of threads may share one.
// Errors: INVALID_ARGUMENT for a damaged file or a step that is not supported.
class Tokenizer {
 public:
  // Reads tokenizer.json, and takes BOS and EOS from tokenizer_config.json or
  // else special_tokens_map.json, where those exist.
  static absl::StatusOr<std::shared_ptr<const Tokenizer>> Load(
      const std::string& folder, const NewTokens& new_tokens = {});
  // `config_json` is the text of tokenizer_config.json, or empty.
  static absl::StatusOr<std::shared_ptr<const Tokenizer>> Parse(
      std::string_view tokenizer_json, std::string_view config_json,
      std::string_view name_for_errors);

  explicit Tokenizer(std::unique_ptr<const Pipeline> pipeline);
  ~Tokenizer();

  // The highest id plus one.
  int32_t vocab_size() const;
  // The id of eos_token(), if it has one.
  std::optional<int32_t> end_of_text() const;
  // The config's, or "". Where it names no EOS, that is <|endoftext|>, </s> or
  // <|end_of_text|>, if one of them is an added token.
  std::string bos_token() const;
  std::string eos_token() const;
  // What the post-processor puts before a text. Encoder does not add it.
  std::span<const int32_t> prefix() const;

  // `token` is spelled as in the file, such as "Ġthe".
  std::optional<int32_t> IdOf(std::string_view token) const;
  // Whether `id` is one of the added tokens, special or not.
  bool IsAdded(int32_t id) const;

  // Includes special tokens and skips unknown ids. The bytes need not be whole
  // characters. SentencePiece-style decoders drop one leading space.
  std::string Decode(std::span<const int32_t> ids) const;

  // A checksum of all that decides the ids, blind to the file's layout.
  std::string fingerprint() const;

  // The last offset at which `text` is known to be safe to cut, or 0: encoding
  // the parts, the later ones with `continues`, gives the ids of the whole,
  // whatever follows `text`. `text` starts at the document's start or at an
  // earlier cut, and may end inside a character. Only offsets after `from`
  // are tried, so that a growing text need not be searched again.
  size_t SafeCut(std::string_view text, size_t from = 0) const;

 private:
  friend class Encoder;

  std::unique_ptr<const Pipeline> pipeline_;
};

// Holds scratch space and a 2 MiB cache of words, so keep it between texts.
// Threading: one for each thread.
class Encoder {
 public:
  struct Options {
    // The text follows a SafeCut, so no "▁" is put before it.
    bool continues = false;
    // Gets appended, for each id, the offset in `text` just past it. They never
    // decrease. A token that ends within what the normalizer rewrote ends where
    // that stretch does, and an inserted "▁" has no width.
    std::vector<uint32_t>* ends = nullptr;
  };

  explicit Encoder(std::shared_ptr<const Tokenizer> tokenizer);
  Encoder(Encoder&&) noexcept;
  Encoder& operator=(Encoder&&) noexcept;
  ~Encoder();

  // Appends the ids of `text`, which may hold NUL, without the prefix.
  // Errors: INVALID_ARGUMENT, with nothing appended, if `text` is not UTF-8 or
  // is over 1 GiB.
  absl::Status Encode(std::string_view text, std::vector<int32_t>& ids,
                      Options options);

 private:
  class Stages;

  std::shared_ptr<const Tokenizer> tokenizer_;
  std::unique_ptr<Stages> stages_;
};

}  // namespace lockstep
