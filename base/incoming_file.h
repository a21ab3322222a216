#pragma once

#include <future>
#include <memory>
#include <string>

#include "base/file.h"
#include "base/sha256.h"

namespace lockstep {

// A file that arrives over a network. A piece is written and hashed while the
// next comes, and what has arrived stays if the transfer breaks.
// Threading: one thread at a time.
// Errors: after one, drop it and open the file again.
class IncomingFile {
 public:
  // Goes on from what `path` holds, which it reads through.
  static absl::StatusOr<std::unique_ptr<IncomingFile>> Open(
      const std::string& path);

  int64_t size() const { return size_; }

  // Leaves a used buffer in `bytes`, since a new one costs more than its copy.
  // An error may be the previous piece's.
  absl::Status Append(std::string& bytes);
  // Waits until all that was appended is in the file.
  absl::Status AwaitWrites();
  // Syncs the file, and gives its SHA-256.
  absl::StatusOr<std::string> Finish();

 private:
  IncomingFile() = default;

  absl::Status WritePiece();

  std::string path_;
  UniqueFd fd_;
  int64_t size_ = 0;
  int64_t flushed_ = 0;
  Sha256 digest_;
  std::string piece_;
  // Last, so that they end first.
  std::future<absl::Status> writing_;
  std::future<void> hashing_;
};

}  // namespace lockstep
