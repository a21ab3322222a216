#include "data/token_file.h"

#include <array>
#include <cstring>
#include <vector>

#include "base/arithmetic.h"
#include "base/file.h"

namespace lockstep {
namespace {

constexpr int64_t kLlmcHeaderBytes = 1024;

struct LlmcLayout {
  int32_t magic;
  int32_t version;
  int64_t width;
};
constexpr std::array kLlmcLayouts = {LlmcLayout{20240520, 1, 2},
                                     LlmcLayout{20240801, 7, 4}};
constexpr int32_t kLlmcMultipleChoiceMagic = 20240522;

template <typename T>
T ValueAt(std::string_view bytes, int64_t offset) {
  T value{};
  if (offset + int64_t{sizeof(T)} <= std::ssize(bytes))
    std::memcpy(&value, bytes.data() + offset, sizeof(T));
  return value;
}

uint32_t RawToken(const TokenFile& file, int64_t index) {
  return file.width == 2 ? ValueAt<uint16_t>(file.tokens, 2 * index)
                         : ValueAt<uint32_t>(file.tokens, 4 * index);
}

absl::Status CheckSize(const TokenFile& file, int64_t expected_bytes,
                       std::string_view authority) {
  const int64_t bytes = std::ssize(file.mapping.bytes());
  if (bytes == expected_bytes) return absl::OkStatus();
  return DataLoss(
      "{} is {}: it has {} bytes, but {} calls for {}. Copy or write it again.",
      file.path, bytes < expected_bytes ? "truncated" : "too long", bytes,
      authority, expected_bytes);
}

absl::Status ReadLlmcHeader(const LlmcLayout& layout, TokenFile& file) {
  const std::string_view bytes = file.mapping.bytes();
  if (std::ssize(bytes) < kLlmcHeaderBytes)
    return CheckSize(file, kLlmcHeaderBytes, "its header");
  if (const auto version = ValueAt<int32_t>(bytes, 4);
      version != layout.version) {
    return InvalidArgument(
        "{} is an llm.c shard of version {}, but Lockstep reads version {}. "
        "Tokenize the text again.",
        file.path, version, layout.version);
  }
  file.width = layout.width;
  file.tokens = bytes.substr(kLlmcHeaderBytes);
  return CheckSize(file,
                   kLlmcHeaderBytes + ValueAt<uint32_t>(bytes, 8) * file.width,
                   "its header");
}

absl::Status ReadMegatronIndex(const std::string& path, TokenFile& file) {
  constexpr int64_t kHeaderBytes = 34;
  constexpr uint8_t kInt32 = 4;
  constexpr uint8_t kUint16 = 8;
  ASSIGN_OR_RETURN(const MappedFile mapping, MappedFile::Open(path));
  const std::string_view index = mapping.bytes();
  if (!index.starts_with(std::string_view("MMIDIDX\0\0", 9)) ||
      ValueAt<uint64_t>(index, 9) != 1) {
    return InvalidArgument(
        "{} is not a Megatron index of version 1. Write it again, or move it "
        "away from {}.",
        path, file.path);
  }
  const auto type = ValueAt<uint8_t>(index, 17);
  if (type != kInt32 && type != kUint16) {
    return InvalidArgument(
        "{} has token type {}, but Lockstep reads uint16 (8) and int32 (4).",
        path, type);
  }
  file.width = type == kUint16 ? 2 : 4;
  const auto sequences = ValueAt<uint64_t>(index, 18);
  const auto documents = ValueAt<uint64_t>(index, 26);
  if (sequences > index.size() || documents > index.size() ||
      kHeaderBytes + 12 * sequences + 8 * documents > index.size()) {
    return DataLoss("{} is truncated. Copy or write it again.", path);
  }
  if (sequences == 0) return CheckSize(file, 0, path);
  const auto last = static_cast<int64_t>(sequences - 1);
  const auto last_offset =
      ValueAt<uint64_t>(index, kHeaderBytes + 4 * (last + 1) + 8 * last);
  const uint64_t last_length =
      ValueAt<uint32_t>(index, kHeaderBytes + 4 * last);
  return CheckSize(
      file, static_cast<int64_t>(last_offset + last_length * file.width), path);
}

absl::Status ReadLayout(TokenFile& file) {
  if (file.path.ends_with(".bin")) {
    const std::string index = file.path.substr(0, file.path.size() - 3) + "idx";
    if (PathExists(index)) return ReadMegatronIndex(index, file);
  }
  const auto magic = ValueAt<int32_t>(file.tokens, 0);
  for (const LlmcLayout& layout : kLlmcLayouts) {
    if (magic == layout.magic) return ReadLlmcHeader(layout, file);
  }
  if (magic == kLlmcMultipleChoiceMagic) {
    return InvalidArgument(
        "{} is llm.c's multiple-choice data, not a token shard. Leave it out.",
        file.path);
  }
  if (file.tokens.size() % 2 == 0) return absl::OkStatus();
  return DataLoss(
      "{} is truncated, or is not a token shard: it has no header, and its {} "
      "bytes are not whole uint16 tokens.",
      file.path, file.tokens.size());
}

}  // namespace

void TokenFile::Read(int64_t first, int64_t count, MarkedToken* out) const {
  for (int64_t i = 0; i < count; ++i) {
    const uint32_t token = RawToken(*this, first + i);
    out[i] = marked ? token : std::min(token, kIdMask) | kTrained;
  }
  mapping.Release(tokens.substr(first * width, count * width));
}

absl::Status TokenFile::CheckIds(int32_t vocab_size) const {
  constexpr int64_t kPiece = 1 << 20;
  std::vector<MarkedToken> piece(std::min(kPiece, size()));
  for (int64_t i = 0; i < CeilDiv(size(), kPiece); ++i) {
    const Range range = Block(size(), kPiece, i);
    Read(range.begin, range.size(), piece.data());
    for (int64_t at = range.begin; at < range.end; ++at) {
      if (static_cast<int32_t>(piece[at - range.begin] & kIdMask) < vocab_size)
        continue;
      return InvalidArgument(
          "{}: token {} has id {}, but the model's vocabulary has {} entries. "
          "Tokenize the data with this model's tokenizer.",
          path, at,
          marked ? RawToken(*this, at) & kIdMask : RawToken(*this, at),
          vocab_size);
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<TokenFile> OpenTokenShard(const std::string& path) {
  TokenFile file{.path = path};
  if (path.ends_with(".idx")) file.path.replace(path.size() - 3, 3, "bin");
  ASSIGN_OR_RETURN(file.mapping, MappedFile::Open(file.path));
  file.tokens = file.mapping.bytes();
  RETURN_IF_ERROR(ReadLayout(file));
  return file;
}

bool IsTokenShardName(const std::string& path) {
  return path.ends_with(".bin") || path.ends_with(".idx");
}

std::string LlmcHeader(int64_t count, int64_t width) {
  const LlmcLayout& layout = kLlmcLayouts[width == 2 ? 0 : 1];
  const std::array<int32_t, kLlmcHeaderBytes / 4> header = {
      layout.magic, layout.version, static_cast<int32_t>(count)};
  return {reinterpret_cast<const char*>(header.data()), kLlmcHeaderBytes};
}

}  // namespace lockstep
