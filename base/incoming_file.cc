#include "base/incoming_file.h"

#include <fcntl.h>
#include <unistd.h>

#include "base/input_file.h"

namespace lockstep {

absl::StatusOr<std::unique_ptr<IncomingFile>> IncomingFile::Open(
    const std::string& path) {
  std::unique_ptr<IncomingFile> file(new IncomingFile);
  file->path_ = path;
  ASSIGN_OR_RETURN(file->fd_, OpenFile(path, O_WRONLY | O_CREAT | O_APPEND));
  ASSIGN_OR_RETURN(const InputFile earlier, InputFile::Open(path));
  RETURN_IF_ERROR(earlier.Scan(earlier.whole(), [&](std::string_view piece) {
    file->digest_.Add(piece);
  }));
  file->size_ = earlier.size();
  return file;
}

absl::Status IncomingFile::Append(std::string bytes) {
  constexpr int64_t kFlushBytes = 16 << 20;
  RETURN_IF_ERROR(WriteAll(fd_.get(), bytes, path_));
  size_ += std::ssize(bytes);
  if (size_ - flushed_ >= kFlushBytes) {
    // Only a hint: Finish reports what the disk could not take.
    sync_file_range(fd_.get(), flushed_, size_ - flushed_,
                    SYNC_FILE_RANGE_WRITE);
    flushed_ = size_;
  }
  if (hashing_.valid()) hashing_.get();
  hashing_ = std::async(std::launch::async, [this, piece = std::move(bytes)] {
    digest_.Add(piece);
  });
  return absl::OkStatus();
}

absl::StatusOr<std::string> IncomingFile::Finish() {
  if (fsync(fd_.get()) != 0) return SystemError("sync", path_);
  if (hashing_.valid()) hashing_.get();
  return digest_.Finish();
}

}  // namespace lockstep
