#include "data/token_file.h"

#include <cstring>
#include <vector>

namespace lockstep {
namespace {

template <typename Id>
void WidenIds(std::string_view bytes, std::vector<uint64_t>& ids) {
  for (size_t i = 0; i < ids.size(); ++i) {
    Id id = 0;
    std::memcpy(&id, bytes.data() + i * sizeof(id), sizeof(id));
    ids[i] = id;
  }
}

absl::StatusOr<std::vector<uint64_t>> ReadStored(const TokenFile& file,
                                                 Range tokens) {
  ASSIGN_OR_RETURN(
      const std::string bytes,
      file.file.Read(
          Range{tokens.begin * file.width, tokens.end * file.width}.Shifted(
              file.bytes.begin)));
  std::vector<uint64_t> ids(tokens.size());
  if (file.width == 1) WidenIds<uint8_t>(bytes, ids);
  if (file.width == 2) WidenIds<uint16_t>(bytes, ids);
  if (file.width == 4) WidenIds<uint32_t>(bytes, ids);
  if (file.width == 8) WidenIds<uint64_t>(bytes, ids);
  return ids;
}

}  // namespace

absl::Status TokenFile::Read(Range tokens, MarkedToken* out) const {
  ASSIGN_OR_RETURN(const std::vector<uint64_t> ids, ReadStored(*this, tokens));
  for (const uint64_t id : ids)
    *out++ = marked ? id : std::min<uint64_t>(id, kIdMask) | kTrained;
  return absl::OkStatus();
}

absl::Status TokenFile::CheckIds(int32_t vocab_size, Range tokens) const {
  constexpr int64_t kPiece = 1 << 16;
  for (int64_t i = 0; i < CeilDiv(tokens.size(), kPiece); ++i) {
    const Range range = Block(tokens.size(), kPiece, i).Shifted(tokens.begin);
    ASSIGN_OR_RETURN(const std::vector<uint64_t> ids, ReadStored(*this, range));
    for (int64_t at = 0; at < range.size(); ++at) {
      const uint64_t id = marked ? ids[at] & kIdMask : ids[at];
      if (id < static_cast<uint64_t>(vocab_size)) continue;
      return InvalidArgument(
          "{}: token {} has id {}, but the model's vocabulary has {} entries. "
          "Tokenize the data with this model's tokenizer.",
          path(), range.begin + at, id, vocab_size);
    }
  }
  return absl::OkStatus();
}

}  // namespace lockstep
