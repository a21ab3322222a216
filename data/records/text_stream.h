#pragma once

#include <memory>
#include <string>

#include "base/text_decoder.h"
#include "data/records/byte_stream.h"

namespace lockstep {

// What a TextDecoder makes of a file, in constant memory.
class TextStream {
 public:
  // `path` only names it in errors.
  static absl::StatusOr<TextStream> Over(UniqueFd file, const std::string& path,
                                         TextDecoder::BadBytes bad_bytes);

  // The next piece, of whole characters. Empty only at the end.
  absl::StatusOr<std::string> Read();

  // The line that the next piece starts on.
  int64_t line() const { return decoder_.line(); }
  double progress() const { return bytes_->progress(); }

 private:
  TextStream(std::unique_ptr<ByteStream> bytes, TextDecoder decoder)
      : bytes_(std::move(bytes)), decoder_(std::move(decoder)) {}

  std::unique_ptr<ByteStream> bytes_;
  TextDecoder decoder_;
};

}  // namespace lockstep
