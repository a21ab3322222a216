#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "base/file.h"
#include "base/status.h"

namespace lockstep {

// A file's bytes, decompressed if it starts as gzip or zstd does.
// Errors: DATA_LOSS if compressed data is cut short or damaged.
class ByteStream {
 public:
  static constexpr size_t kChunkBytes = 256 << 10;

  class Decoder;

  // `path` only names it in errors.
  static absl::StatusOr<std::unique_ptr<ByteStream>> Over(
      UniqueFd fd, const std::string& path);
  ~ByteStream();

  // The next kChunkBytes. Fewer only at the end, and then none.
  absl::StatusOr<std::string> Read();

  // The share of the file on disk that has been used, from 0 to 1.
  double progress() const;

 private:
  ByteStream(std::string path, UniqueFd fd);

  // Reads on if nothing is left in `unread_`.
  absl::Status Refill();

  std::string path_;
  UniqueFd fd_;
  std::unique_ptr<Decoder> decoder_;  // Null if the file is not compressed.
  std::string input_;
  std::string_view unread_;  // The end of `input_`.
  int64_t file_bytes_ = 0;
  int64_t read_bytes_ = 0;
  bool at_end_of_file_ = false;
};

}  // namespace lockstep
