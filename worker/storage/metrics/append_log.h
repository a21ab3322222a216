#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "base/file.h"
#include "worker/storage/metrics/bucket_log.h"

namespace lockstep {

// A log is read whole when its job resumes. This is some twenty million steps.
inline constexpr int64_t kMaxLogBytes = int64_t{8} << 30;

// A file that only grows, and outlasts a full disk.
class AppendLog {
 public:
  // Creates the file if it must, and cuts it to `kept_bytes`. In a bucket,
  // `guard` is asked before each change.
  static absl::StatusOr<AppendLog> Open(const std::string& path,
                                        size_t kept_bytes,
                                        const Buckets::Guard& guard);

  // While the disk is full, bytes wait in memory, up to a limit.
  absl::Status Append(std::string_view bytes);
  absl::Status Flush();
  // Any thread may call it.
  absl::Status Sync();

  // Whether the file is still at its path, with all that was written to it.
  bool IsIntact() const;
  const std::string& path() const { return path_; }

 private:
  AppendLog(std::string path, UniqueFd fd, int64_t size)
      : path_(std::move(path)), fd_(std::move(fd)), size_(size) {}

  std::string path_;
  UniqueFd fd_;
  int64_t size_;
  std::string unwritten_;
  std::unique_ptr<BucketLog> in_bucket_;  // In place of those three.
};

}  // namespace lockstep
