#include "data/token_shard.h"

#include <array>
#include <cstring>
#include <regex>
#include <vector>

#include "base/text.h"

namespace lockstep {
namespace {

using Layout = TokenShard::Layout;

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

absl::Status CheckSize(const TokenFile& tokens, int64_t expected_bytes,
                       std::string_view authority) {
  const int64_t bytes = tokens.file.size();
  if (bytes == expected_bytes) return absl::OkStatus();
  return DataLoss(
      "{} is {}: it has {} bytes, but {} calls for {}. Copy or write it again.",
      tokens.path(), bytes < expected_bytes ? "truncated" : "too long", bytes,
      authority, expected_bytes);
}

absl::Status ReadLlmcHeader(const LlmcLayout& layout, std::string_view start,
                            TokenFile& tokens) {
  if (std::ssize(start) < kLlmcHeaderBytes)
    return CheckSize(tokens, kLlmcHeaderBytes, "its header");
  if (const auto version = ValueAt<int32_t>(start, 4);
      version != layout.version) {
    return InvalidArgument(
        "{} is an llm.c shard of version {}, but Lockstep reads version {}. "
        "Tokenize the text again.",
        tokens.path(), version, layout.version);
  }
  tokens.width = layout.width;
  tokens.bytes.begin = kLlmcHeaderBytes;
  return CheckSize(
      tokens, kLlmcHeaderBytes + ValueAt<uint32_t>(start, 8) * tokens.width,
      "its header");
}

// The header is the text of a Python dict, which NumPy writes in this one way.
// The rows of a matrix are read end to end.
absl::Status ReadNumPyHeader(std::string_view start, TokenFile& tokens) {
  static const std::regex kHeader(
      R"(\{'descr': '[<|][ui]([1248])', 'fortran_order': False, 'shape': \((\d{1,15}),? ?(\d{0,15})\),? ?\})");
  const bool is_version_one = ValueAt<uint8_t>(start, 6) == 1;
  const int64_t text_begin = is_version_one ? 10 : 12;
  const int64_t text_bytes = is_version_one ? ValueAt<uint16_t>(start, 8)
                                            : ValueAt<uint32_t>(start, 8);
  const std::string text(
      start.substr(std::min<size_t>(text_begin, start.size()), text_bytes));
  std::smatch match;
  const bool understood = std::regex_search(text, match, kHeader);
  const double count =
      understood ? std::stod(match[2]) *
                       (match[3].length() > 0 ? std::stod(match[3]) : 1)
                 : 0;
  if (!understood || count > 1e15) {
    return InvalidArgument(
        "{} is a NumPy array of {}, but token ids must be little-endian "
        "integers in one or two dimensions. "
        "Save them with `ids.astype(numpy.uint32).ravel()`.",
        tokens.path(), Excerpt(text.substr(0, text.find('}') + 1), 100));
  }
  tokens.width = std::stoi(match[1]);
  tokens.bytes.begin = text_begin + text_bytes;
  return CheckSize(
      tokens, tokens.bytes.begin + static_cast<int64_t>(count) * tokens.width,
      "its header");
}

absl::Status ReadMegatronIndex(const std::string& path, TokenFile& tokens) {
  constexpr int64_t kHeaderBytes = 34;
  constexpr uint8_t kInt32 = 4;
  constexpr uint8_t kUint16 = 8;
  ASSIGN_OR_RETURN(const InputFile index, InputFile::Open(path));
  ASSIGN_OR_RETURN(const std::string header, index.Read({0, kHeaderBytes}));
  if (!header.starts_with(std::string_view("MMIDIDX\0\0", 9)) ||
      ValueAt<uint64_t>(header, 9) != 1) {
    return InvalidArgument(
        "{} is not a Megatron index of version 1. Write it again, or move it "
        "away from {}.",
        path, tokens.path());
  }
  const auto type = ValueAt<uint8_t>(header, 17);
  if (type != kInt32 && type != kUint16) {
    return InvalidArgument(
        "{} has token type {}, but Lockstep reads uint16 (8) and int32 (4).",
        path, type);
  }
  tokens.width = type == kUint16 ? 2 : 4;
  const auto sequences = ValueAt<uint64_t>(header, 18);
  const auto documents = ValueAt<uint64_t>(header, 26);
  const uint64_t size = index.size();
  if (sequences > size || documents > size ||
      kHeaderBytes + 12 * sequences + 8 * documents > size) {
    return DataLoss("{} is truncated. Copy or write it again.", path);
  }
  if (sequences == 0) return CheckSize(tokens, 0, path);
  const auto count = static_cast<int64_t>(sequences);
  uint32_t last_length = 0;
  uint64_t last_offset = 0;
  RETURN_IF_ERROR(
      index.Read(Range{-4, 0}.Shifted(kHeaderBytes + 4 * count), &last_length));
  RETURN_IF_ERROR(index.Read(Range{-8, 0}.Shifted(kHeaderBytes + 12 * count),
                             &last_offset));
  return CheckSize(
      tokens, static_cast<int64_t>(last_offset + last_length * tokens.width),
      path);
}

absl::StatusOr<Layout> ReadLayout(TokenFile& tokens) {
  const std::string& path = tokens.path();
  if (path.ends_with(".bin")) {
    const std::string index = path.substr(0, path.size() - 3) + "idx";
    if (PathExists(index)) {
      RETURN_IF_ERROR(ReadMegatronIndex(index, tokens));
      return Layout::kMegatron;
    }
  }
  ASSIGN_OR_RETURN(const std::string start,
                   tokens.file.Read({0, kLlmcHeaderBytes}));
  if (start.starts_with("\x93NUMPY")) {
    RETURN_IF_ERROR(ReadNumPyHeader(start, tokens));
    return Layout::kNumPy;
  }
  const auto magic = ValueAt<int32_t>(start, 0);
  for (const LlmcLayout& layout : kLlmcLayouts) {
    if (magic != layout.magic) continue;
    RETURN_IF_ERROR(ReadLlmcHeader(layout, start, tokens));
    return Layout::kLlmc;
  }
  if (magic == kLlmcMultipleChoiceMagic) {
    return InvalidArgument(
        "{} is llm.c's multiple-choice data, not a token shard. Leave it out.",
        path);
  }
  if (tokens.bytes.size() % tokens.width == 0) return Layout::kBare;
  return DataLoss(
      "{} is truncated, or is not a token shard: it has no header, and its {} "
      "bytes are not whole {}-bit tokens.",
      path, tokens.bytes.size(), 8 * tokens.width);
}

}  // namespace

absl::StatusOr<TokenShard> OpenTokenShard(const std::string& path,
                                          int64_t width) {
  ASSIGN_OR_RETURN(const InputFile file,
                   InputFile::Open(path.ends_with(".idx")
                                       ? path.substr(0, path.size() - 3) + "bin"
                                       : path));
  TokenShard shard{{file, file.whole(), width > 0 ? width : 2}};
  ASSIGN_OR_RETURN(shard.layout, ReadLayout(shard.tokens));
  if (width == 0 || width == shard.tokens.width) return shard;
  return InvalidArgument(
      "{} says that its ids have {} bits, but the source's dtype has {}. "
      "Remove dtype.",
      file.path(), 8 * shard.tokens.width, 8 * width);
}

absl::StatusOr<std::string> DoubtUint16(const TokenFile& tokens,
                                        int32_t vocab_size) {
  constexpr int64_t kSampleTokens = 8192;
  // No vocabulary has an id whose upper 16 bits come to more.
  constexpr MarkedToken kLargestUpperHalf = 15;
  if (vocab_size > 1 << 16)
    return fmt::format("16 bits cannot hold all of the model's {} ids",
                       vocab_size);
  std::vector<MarkedToken> sample(std::min(kSampleTokens, tokens.size()));
  RETURN_IF_ERROR(tokens.Read({0, std::ssize(sample)}, sample.data()));
  std::array<MarkedToken, 2> largest = {};
  for (size_t i = 0; i < sample.size(); ++i)
    largest[i % 2] = std::max(largest[i % 2], sample[i] & kIdMask);
  const bool looks_wide =
      tokens.size() % 2 == 0 && sample.size() >= 8 &&
      (largest[1] == 0 ? largest[0] > 0
                       : largest[1] <= kLargestUpperHalf && largest[0] > 0xFF);
  return looks_wide ? "it looks like 32-bit or 64-bit ids" : "";
}

bool IsTokenShardName(const std::string& path) {
  return path.ends_with(".bin") || path.ends_with(".idx") ||
         path.ends_with(".npy");
}

std::string LlmcHeader(int64_t count, int64_t width) {
  const LlmcLayout& layout = kLlmcLayouts[width == 2 ? 0 : 1];
  const std::array<int32_t, kLlmcHeaderBytes / 4> header = {
      layout.magic, layout.version, static_cast<int32_t>(count)};
  return {reinterpret_cast<const char*>(header.data()), kLlmcHeaderBytes};
}

}  // namespace lockstep
