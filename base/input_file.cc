#include "base/input_file.h"

#include <unistd.h>

#include <cerrno>
#include <mutex>

#include "base/buckets.h"
#include "base/file_stamp.h"
#include "base/machine.h"

namespace lockstep {
namespace {

absl::Status ChangedWhileOpen(const std::string& path) {
  return WithBlame(Blame::kNobody,
                   Error(absl::StatusCode::kAborted,
                         "{} changed while it was being read.", path));
}

}  // namespace

struct InputFile::Opened {
  std::string path;
  UniqueFd fd;
  FileStamp stamp;
  std::unique_ptr<ObjectReader> object;  // In place of `fd`, in a bucket.
};

absl::StatusOr<InputFile> InputFile::Open(const std::string& path) {
  // A job holds all its shards open.
  static std::once_flag raised;
  std::call_once(raised, RaiseOpenFileLimit);
  Opened opened{.path = path};
  if (IsBucketPath(path)) {
    ASSIGN_OR_RETURN(opened.object, InBucket(&Buckets::Open, path));
    opened.stamp.size = opened.object->size();
  } else {
    ASSIGN_OR_RETURN(opened.fd, OpenToRead(path));
    const std::optional<FileStamp> stamp = FileStamp::Of(opened.fd);
    if (!stamp) return SystemError("inspect", path);
    opened.stamp = *stamp;
  }
  InputFile file;
  file.opened_ = std::make_shared<const Opened>(std::move(opened));
  return file;
}

const std::string& InputFile::path() const { return opened_->path; }

int64_t InputFile::size() const { return opened_->stamp.size; }

absl::Status InputFile::Read(Range bytes, void* out) const {
  if (opened_->object) {
    char* next = static_cast<char*>(out);
    return opened_->object->Scan(bytes, [&](std::string_view piece) {
      next += piece.copy(next, piece.size());
    });
  }
  for (int64_t done = 0; done < bytes.size();) {
    const ssize_t count =
        pread(opened_->fd.get(), static_cast<char*>(out) + done,
              bytes.size() - done, bytes.begin + done);
    if (count < 0 && errno == EINTR) continue;
    // On NFS, removing a file takes it from its readers too.
    if (count == 0 || (count < 0 && errno == ESTALE))
      return ChangedWhileOpen(path());
    if (count < 0) return SystemError("read", path());
    done += count;
  }
  // Afterwards, since a write stamps the file before its bytes can be seen.
  return CheckUnchanged();
}

absl::StatusOr<std::string> InputFile::Read(Range bytes) const {
  bytes = Intersection(bytes, whole());
  std::string text(bytes.size(), '\0');
  RETURN_IF_ERROR(Read(bytes, text.data()));
  return text;
}

absl::Status InputFile::Scan(
    Range bytes, const std::function<void(std::string_view)>& visit) const {
  if (opened_->object) return opened_->object->Scan(bytes, visit);
  constexpr int64_t kPieceBytes = 1 << 20;
  std::string piece;
  for (int64_t i = 0; i < CeilDiv(bytes.size(), kPieceBytes); ++i) {
    const Range part = Block(bytes.size(), kPieceBytes, i).Shifted(bytes.begin);
    piece.resize(part.size());
    RETURN_IF_ERROR(Read(part, piece.data()));
    visit(piece);
  }
  return absl::OkStatus();
}

absl::Status InputFile::CheckUnchanged() const {
  const FileStamp& then = opened_->stamp;
  const std::optional<FileStamp> now = FileStamp::Of(opened_->fd);
  if (now == then) return absl::OkStatus();
  // A writer can put the modification time back, but not the change time.
  // Moving or removing the file advances that too, and is no change to us.
  const bool only_moved = now && now->size == then.size &&
                          now->modified_ns == then.modified_ns &&
                          !IsFileAt(opened_->fd, path());
  return only_moved ? absl::OkStatus() : ChangedWhileOpen(path());
}

}  // namespace lockstep
