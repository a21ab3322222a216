#pragma once

#include <memory>
#include <string>

#include "base/status.h"
#include "data/records/byte_stream.h"

namespace lockstep {

// What NormalizeText would make of a file, in constant memory: UTF-8 with "\n"
// line ends and no byte-order mark. Errors name the file and the line.
class TextStream {
 public:
  static absl::StatusOr<TextStream> Open(const std::string& path);

  // The next piece, of whole characters. Empty only at the end.
  absl::StatusOr<std::string> Read();

  // The line that the next piece starts on.
  int64_t line() const { return line_; }
  double progress() const { return bytes_->progress(); }

 private:
  enum class Encoding { kUtf8, kUtf16Little, kUtf16Big };

  TextStream(std::string path, std::unique_ptr<ByteStream> bytes)
      : path_(std::move(path)), bytes_(std::move(bytes)) {}

  // These take the whole characters out of `pending_`.
  absl::StatusOr<std::string> TakeUtf8();
  absl::StatusOr<std::string> TakeUtf16();

  void UnifyLineEnds(std::string& text);
  // The line of what follows `text`, the start of the next piece.
  int64_t LineAfter(std::string text);

  std::string path_;
  std::unique_ptr<ByteStream> bytes_;
  Encoding encoding_ = Encoding::kUtf8;
  std::string pending_;
  bool at_end_ = false;  // Nothing follows `pending_`.
  bool after_carriage_return_ = false;
  int64_t line_ = 1;
};

}  // namespace lockstep
