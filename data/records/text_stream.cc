#include "data/records/text_stream.h"

#include <algorithm>

#include "base/text.h"
#include "data/records/foreign_formats.h"

namespace lockstep {
namespace {

bool IsHighSurrogate(char32_t unit) { return (unit & 0xFC00) == 0xD800; }
bool IsLowSurrogate(char32_t unit) { return (unit & 0xFC00) == 0xDC00; }

}  // namespace

absl::StatusOr<TextStream> TextStream::Open(const std::string& path) {
  ASSIGN_OR_RETURN(std::unique_ptr<ByteStream> bytes, ByteStream::Open(path));
  ASSIGN_OR_RETURN(std::string start, bytes->Read());
  RETURN_IF_ERROR(RefuseForeignFormat(start, path));
  TextStream stream(path, std::move(bytes));
  if (start.starts_with("\xFF\xFE") || start.starts_with("\xFE\xFF")) {
    stream.encoding_ =
        start[0] == '\xFF' ? Encoding::kUtf16Little : Encoding::kUtf16Big;
    start.erase(0, 2);
  } else if (start.starts_with("\xEF\xBB\xBF")) {
    start.erase(0, 3);
  }
  stream.pending_ = std::move(start);
  return stream;
}

absl::StatusOr<std::string> TextStream::Read() {
  while (true) {
    ASSIGN_OR_RETURN(std::string text,
                     encoding_ == Encoding::kUtf8 ? TakeUtf8() : TakeUtf16());
    UnifyLineEnds(text);
    line_ += std::count(text.begin(), text.end(), '\n');
    if (!text.empty() || at_end_) return text;
    ASSIGN_OR_RETURN(const std::string chunk, bytes_->Read());
    at_end_ = chunk.empty();
    pending_ += chunk;
  }
}

absl::StatusOr<std::string> TextStream::TakeUtf8() {
  const size_t size =
      pending_.size() - (at_end_ ? 0 : UnfinishedUtf8Bytes(pending_));
  std::string text = std::exchange(pending_, pending_.substr(size));
  text.resize(size);
  const size_t bad = TextBytes(text);
  if (bad == size) return text;
  return NotText(path_, LineAfter(text.substr(0, bad)), text[bad]);
}

absl::StatusOr<std::string> TextStream::TakeUtf16() {
  const size_t high = encoding_ == Encoding::kUtf16Big ? 0 : 1;
  const auto unit = [&](size_t at) -> char32_t {
    return static_cast<uint8_t>(pending_[at + high]) << 8 |
           static_cast<uint8_t>(pending_[at + 1 - high]);
  };
  std::string text;
  size_t at = 0;
  while (at + 2 <= pending_.size()) {
    char32_t code = unit(at);
    if (code == 0 || IsLowSurrogate(code)) break;
    if (IsHighSurrogate(code)) {
      if (at + 4 > pending_.size() || !IsLowSurrogate(unit(at + 2))) break;
      at += 2;
      code = 0x10000 + ((code & 0x3FF) << 10 | (unit(at) & 0x3FF));
    }
    AppendCharacter(code, text);
    at += 2;
  }
  pending_.erase(0, at);
  // Up to three bytes may be the start of a character in the next chunk.
  if (pending_.size() <= (at_end_ ? 0 : 3)) return text;
  return InvalidArgument(
      "{}:{}: this is not valid UTF-16 text. Save the file as UTF-8.", path_,
      LineAfter(std::move(text)));
}

void TextStream::UnifyLineEnds(std::string& text) {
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

int64_t TextStream::LineAfter(std::string text) {
  UnifyLineEnds(text);
  return line_ + std::count(text.begin(), text.end(), '\n');
}

}  // namespace lockstep
