// Token ids on disk, mapped into memory.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "base/mapped_file.h"
#include "base/status.h"

namespace lockstep {

// A token id with two marks in its top bits.
using MarkedToken = uint32_t;
inline constexpr MarkedToken kStartsDocument = 1U << 31;
// The token before it is trained to predict it. Never set with kStartsDocument.
inline constexpr MarkedToken kTrained = 1U << 30;
inline constexpr MarkedToken kIdMask = kTrained - 1;

struct TokenFile {
  int64_t size() const { return std::ssize(tokens) / width; }

  // Without marks of its own, a file is one document, trained throughout.
  void Read(int64_t first, int64_t count, MarkedToken* out) const;

  // Reads the whole file, and names the first id that the model does not have.
  absl::Status CheckIds(int32_t vocab_size) const;

  std::string path;
  MappedFile mapping;
  std::string_view tokens;  // Inside `mapping`.
  int64_t width = 2;        // Bytes a token: 2 or 4.
  bool marked = false;
};

// Megatron's if an .idx lies beside it, llm.c's if it has that header, and
// otherwise nanoGPT's bare uint16.
absl::StatusOr<TokenFile> OpenTokenShard(const std::string& path);

// Whether the name ends in .bin or .idx.
bool IsTokenShardName(const std::string& path);

// The header of an llm.c shard of `count` tokens, each `width` bytes.
std::string LlmcHeader(int64_t count, int64_t width);

}  // namespace lockstep
