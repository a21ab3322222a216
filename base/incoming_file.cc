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

absl::Status IncomingFile::Append(std::string& bytes) {
  RETURN_IF_ERROR(AwaitWrites());
  piece_.swap(bytes);
  size_ += std::ssize(piece_);
  writing_ = std::async(std::launch::async, &IncomingFile::WritePiece, this);
  hashing_ = std::async(std::launch::async, [this] { digest_.Add(piece_); });
  return absl::OkStatus();
}

absl::Status IncomingFile::WritePiece() {
  constexpr int64_t kFlushBytes = 16 << 20;
  RETURN_IF_ERROR(WriteAll(fd_.get(), piece_, path_));
  if (size_ - flushed_ < kFlushBytes) return absl::OkStatus();
  // Only a hint: Finish reports what the disk could not take.
  sync_file_range(fd_.get(), flushed_, size_ - flushed_, SYNC_FILE_RANGE_WRITE);
  flushed_ = size_;
  return absl::OkStatus();
}

absl::Status IncomingFile::AwaitWrites() {
  if (!writing_.valid()) return absl::OkStatus();
  hashing_.get();
  return writing_.get();
}

absl::StatusOr<std::string> IncomingFile::Finish() {
  RETURN_IF_ERROR(AwaitWrites());
  if (fsync(fd_.get()) != 0) return SystemError("sync", path_);
  return digest_.Finish();
}

}  // namespace lockstep
