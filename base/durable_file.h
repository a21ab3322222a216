// Writes that survive a crash: a reader sees the old content or the new.
#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "base/blob_writer.h"
#include "base/checksum.h"
#include "base/file.h"
#include "base/status.h"

namespace lockstep {

// A file that appears at its path only on Commit. Until then it is written
// under the suffix ".partial", and is removed if it is abandoned.
class DurableFile {
 public:
  static absl::StatusOr<DurableFile> Create(const std::string& path);
  DurableFile(DurableFile&&) = default;
  ~DurableFile();

  absl::Status Append(std::string_view bytes);
  // For a header that is known only at the end. Append nothing after this, and
  // do not use checksum().
  absl::Status ReplaceStart(std::string_view bytes);
  // Syncs the file, renames it into place and syncs its folder.
  absl::Status Commit();

  std::string checksum() const { return checksum_.Hex(); }

 private:
  DurableFile(std::string path, UniqueFd fd)
      : path_(std::move(path)), fd_(std::move(fd)) {}

  std::string path_;
  UniqueFd fd_;
  std::unique_ptr<BlobWriter> upload_;  // In place of `fd_`, in a bucket.
  int64_t unsynced_bytes_ = 0;
  Checksum checksum_;
};

absl::Status WriteFileDurably(const std::string& path, std::string_view bytes);

// Makes the folder's entries durable.
absl::Status SyncFolder(const std::string& path);

// Renames a file or folder, then syncs the folder that holds `to`.
absl::Status RenameDurably(const std::string& from, const std::string& to);

// Points the link at `target` in one step, whether or not it existed.
absl::Status ReplaceSymlink(const std::string& link, const std::string& target);

}  // namespace lockstep
