#include "base/durable_file.h"

#include <fcntl.h>
#include <unistd.h>

#include <cstdio>

#include "base/buckets.h"
#include "base/folder_entry.h"

namespace lockstep {
namespace {

std::string PartialPath(const std::string& path) { return path + ".partial"; }

}  // namespace

absl::StatusOr<DurableFile> DurableFile::Create(const std::string& path) {
  if (IsBucketPath(path)) {
    DurableFile file(path, UniqueFd());
    ASSIGN_OR_RETURN(file.upload_, InBucket(&Buckets::Create, path));
    return file;
  }
  ASSIGN_OR_RETURN(UniqueFd fd,
                   OpenFile(PartialPath(path), O_WRONLY | O_CREAT | O_TRUNC));
  return DurableFile(path, std::move(fd));
}

DurableFile::~DurableFile() {
  if (fd_.valid()) RemoveRecursively(PartialPath(path_)).IgnoreError();
}

absl::Status DurableFile::Append(std::string_view bytes) {
  checksum_.Add(bytes);
  if (upload_) return upload_->Append(bytes);
  RETURN_IF_ERROR(WriteAll(fd_.get(), bytes, path_));
  // One sync of a huge file could take so long that it looked like a hang.
  constexpr int64_t kMostUnsyncedBytes = 256 << 20;
  unsynced_bytes_ += std::ssize(bytes);
  if (unsynced_bytes_ < kMostUnsyncedBytes) return absl::OkStatus();
  unsynced_bytes_ = 0;
  return fdatasync(fd_.get()) == 0 ? absl::OkStatus()
                                   : SystemError("sync", path_);
}

absl::Status DurableFile::ReplaceStart(std::string_view bytes) {
  if (upload_) {
    return InvalidArgument(
        "{} is in a bucket, where such a file cannot be written. Write it to "
        "disk, and copy it there.",
        path_);
  }
  if (lseek(fd_.get(), 0, SEEK_SET) != 0) return SystemError("seek in", path_);
  return WriteAll(fd_.get(), bytes, path_);
}

absl::Status DurableFile::Commit() {
  if (upload_) return upload_->Commit();
  if (fsync(fd_.get()) != 0) return SystemError("sync", path_);
  if (close(fd_.Release()) != 0) return SystemError("close", path_);
  return RenameDurably(PartialPath(path_), path_);
}

absl::Status WriteFileDurably(const std::string& path, std::string_view bytes) {
  ASSIGN_OR_RETURN(DurableFile file, DurableFile::Create(path));
  RETURN_IF_ERROR(file.Append(bytes));
  return file.Commit();
}

absl::Status SyncFolder(const std::string& path) {
  if (IsBucketPath(path)) return absl::OkStatus();
  ASSIGN_OR_RETURN(const UniqueFd fd, OpenFile(path, O_RDONLY | O_DIRECTORY));
  return fsync(fd.get()) == 0 ? absl::OkStatus() : SystemError("sync", path);
}

absl::Status RenameDurably(const std::string& from, const std::string& to) {
  constexpr std::string_view kAction = "put in place";
  ASSIGN_OR_RETURN(const FolderEntry target, FolderEntry::Of(to, kAction));
  ASSIGN_OR_RETURN(const FolderEntry source, FolderEntry::Of(from, kAction));
  if (renameat(source.folder.get(), source.name.c_str(), target.folder.get(),
               target.name.c_str()) != 0)
    return SystemError(kAction, to);
  return SyncFolder(ParentFolder(to));
}

absl::Status ReplaceSymlink(const std::string& link,
                            const std::string& target) {
  constexpr std::string_view kAction = "create the link";
  const std::string partial = PartialPath(link);
  ASSIGN_OR_RETURN(const FolderEntry entry, FolderEntry::Of(partial, kAction));
  unlinkat(entry.folder.get(), entry.name.c_str(), 0);
  if (symlinkat(target.c_str(), entry.folder.get(), entry.name.c_str()) != 0)
    return SystemError(kAction, link);
  return RenameDurably(partial, link);
}

}  // namespace lockstep
