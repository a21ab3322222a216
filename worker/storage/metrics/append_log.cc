#include "worker/storage/metrics/append_log.h"

#include <fcntl.h>
#include <unistd.h>

#include "base/file_stamp.h"

namespace lockstep {

absl::StatusOr<AppendLog> AppendLog::Open(const std::string& path,
                                          size_t kept_bytes,
                                          const Buckets::Guard& guard) {
  if (IsBucketPath(path)) {
    std::string kept;
    if (kept_bytes > 0) {
      ASSIGN_OR_RETURN(kept, InBucket(&Buckets::Read, path,
                                      static_cast<int64_t>(kept_bytes)));
    }
    RETURN_IF_ERROR(InBucket(&Buckets::WriteGuarded, path, kept, guard));
    AppendLog log(path, UniqueFd(), 0);
    log.in_bucket_ = std::make_unique<BucketLog>(path, std::move(kept), guard);
    return log;
  }
  ASSIGN_OR_RETURN(UniqueFd fd, OpenFile(path, O_WRONLY | O_CREAT | O_APPEND));
  if (ftruncate(fd.get(), static_cast<off_t>(kept_bytes)) != 0)
    return SystemError("shorten", path);
  return AppendLog(path, std::move(fd), static_cast<int64_t>(kept_bytes));
}

absl::Status AppendLog::Append(std::string_view bytes) {
  constexpr size_t kMaxUnwrittenBytes = 16 << 20;
  if (in_bucket_) {
    in_bucket_->Append(bytes);
    return absl::OkStatus();
  }
  unwritten_ += bytes;
  const absl::Status status = Flush();
  return unwritten_.size() > kMaxUnwrittenBytes ? status : absl::OkStatus();
}

absl::Status AppendLog::Flush() {
  while (!unwritten_.empty()) {
    const ssize_t count =
        write(fd_.get(), unwritten_.data(), unwritten_.size());
    if (count < 0) return SystemError("write", path_);
    unwritten_.erase(0, count);
    size_ += count;
  }
  return absl::OkStatus();
}

bool AppendLog::IsIntact() const {
  if (in_bucket_) return true;  // Each upload restores it.
  return IsFileAt(fd_, path_) &&
         FileStamp::Of(fd_).value_or(FileStamp()).size == size_;
}

absl::Status AppendLog::Sync() {
  if (in_bucket_) return in_bucket_->Sync();
  return fsync(fd_.get()) == 0 ? absl::OkStatus() : SystemError("sync", path_);
}

}  // namespace lockstep
