// Token ids on disk.
#pragma once

#include <cstdint>
#include <string>

#include "base/input_file.h"
#include "base/status.h"

namespace lockstep {

// A token id with two marks in its top bits.
using MarkedToken = uint32_t;
inline constexpr MarkedToken kStartsDocument = 1U << 31;
// The token before it is trained to predict it. Never set with kStartsDocument.
inline constexpr MarkedToken kTrained = 1U << 30;
inline constexpr MarkedToken kIdMask = kTrained - 1;

struct TokenFile {
  const std::string& path() const { return file.path(); }
  int64_t size() const { return bytes.size() / width; }

  // Without marks of its own, a file is one document, trained throughout.
  absl::Status Read(Range tokens, MarkedToken* out) const;

  // Names the first id among `tokens` that the model does not have.
  absl::Status CheckIds(int32_t vocab_size, Range tokens) const;
  absl::Status CheckIds(int32_t vocab_size) const {
    return CheckIds(vocab_size, {0, size()});
  }

  InputFile file;
  Range bytes;        // Where the tokens are.
  int64_t width = 2;  // Bytes a token: 1, 2, 4 or 8.
  bool marked = false;
};

}  // namespace lockstep
