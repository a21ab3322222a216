// Files' bytes as text.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include "base/file.h"

namespace lockstep {

// Gives UTF-8 with "\n" line ends and no byte-order mark, from UTF-8 or from
// UTF-16 with a mark, as the bytes arrive. Errors name the file and the line.
class TextDecoder {
 public:
  // kKept leaves it to the caller to find the bytes that are not UTF-8.
  enum class BadBytes : uint8_t { kRefused, kKept };

  explicit TextDecoder(std::string path,
                       BadBytes bad_bytes = BadBytes::kRefused)
      : path_(std::move(path)), bad_bytes_(bad_bytes) {}

  // The whole characters that `bytes` complete. The first call must be given
  // all of any mark.
  absl::StatusOr<std::string> Decode(std::string_view bytes, bool last);

  // The line that the next text starts on.
  int64_t line() const { return line_; }

 private:
  absl::Status ReadMark();
  // These take the whole characters out of `pending_`.
  std::string TakeUtf8(bool last);
  std::string TakeUtf16();
  void UnifyLineEnds(std::string& text);

  std::string path_;
  BadBytes bad_bytes_;
  std::shared_ptr<void> from_utf16_;  // An iconv_t, or null for UTF-8.
  std::string pending_;
  bool started_ = false;
  bool after_carriage_return_ = false;
  int64_t line_ = 1;
};

absl::StatusOr<std::string> NormalizeText(std::string_view bytes,
                                          std::string_view path);

absl::StatusOr<std::string> ReadTextFile(const std::string& path,
                                         int64_t max_bytes,
                                         Pipes pipes = Pipes::kRefused);

}  // namespace lockstep
