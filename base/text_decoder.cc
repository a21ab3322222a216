#include "base/text_decoder.h"

#include <iconv.h>

#include <algorithm>

#include "base/text.h"

namespace lockstep {

absl::StatusOr<std::string> TextDecoder::Decode(std::string_view bytes,
                                                bool last) {
  constexpr size_t kMostUnfinishedBytes = 3;
  pending_ += bytes;
  if (!std::exchange(started_, true)) RETURN_IF_ERROR(ReadMark());
  std::string text = from_utf16_ ? TakeUtf16() : TakeUtf8(last);
  UnifyLineEnds(text);
  const size_t valid =
      bad_bytes_ == BadBytes::kKept ? text.size() : TextBytes(text);
  line_ += std::ranges::count(std::string_view(text).substr(0, valid), '\n');
  if (valid < text.size()) {
    return InvalidArgument(
        "{}:{}: byte 0x{:02X} is not UTF-8 text. Save the file as UTF-8. An "
        "archive must be unpacked, and a binary table named .parquet or "
        ".arrow.",
        path_, line_, static_cast<uint8_t>(text[valid]));
  }
  if (pending_.size() <= (last ? 0 : kMostUnfinishedBytes)) return text;
  return InvalidArgument(
      "{}:{}: this is not valid UTF-16 text. Save the file as UTF-8.", path_,
      line_);
}

absl::Status TextDecoder::ReadMark() {
  if (pending_.starts_with("\xFF\xFE") || pending_.starts_with("\xFE\xFF")) {
    iconv_t converter = iconv_open("UTF-8", "UTF-16");
    if (reinterpret_cast<intptr_t>(converter) == -1)
      return SystemError("convert from UTF-16 the file", path_);
    from_utf16_.reset(converter, iconv_close);
  } else if (pending_.starts_with("\xEF\xBB\xBF")) {
    pending_.erase(0, 3);
  }
  return absl::OkStatus();
}

std::string TextDecoder::TakeUtf8(bool last) {
  const size_t size =
      pending_.size() - (last ? 0 : UnfinishedUtf8Bytes(pending_));
  std::string text = std::exchange(pending_, pending_.substr(size));
  text.resize(size);
  return text;
}

std::string TextDecoder::TakeUtf16() {
  std::string text(2 * pending_.size(), '\0');
  char* from = pending_.data();
  char* to = text.data();
  size_t from_left = pending_.size();
  size_t to_left = text.size();
  iconv(from_utf16_.get(), &from, &from_left, &to, &to_left);
  pending_.erase(0, pending_.size() - from_left);
  text.resize(text.size() - to_left);
  return text;
}

void TextDecoder::UnifyLineEnds(std::string& text) {
  if (!after_carriage_return_ && text.find('\r') == std::string::npos) return;
  size_t size = 0;
  for (const char byte : text) {
    if (byte != '\n' || !after_carriage_return_) {
      text[size++] = byte == '\r' ? '\n' : byte;
    }
    after_carriage_return_ = byte == '\r';
  }
  text.resize(size);
}

absl::StatusOr<std::string> NormalizeText(std::string_view bytes,
                                          std::string_view path) {
  return TextDecoder(std::string(path)).Decode(bytes, /*last=*/true);
}

absl::StatusOr<std::string> ReadTextFile(const std::string& path,
                                         int64_t max_bytes, Pipes pipes) {
  ASSIGN_OR_RETURN(const std::string bytes, ReadFile(path, max_bytes, pipes));
  return NormalizeText(bytes, path);
}

}  // namespace lockstep
