#include "base/durable_file.h"

#include <fcntl.h>
#include <unistd.h>

#include <cstdio>

#include "base/allowed_paths.h"

namespace lockstep {
namespace {

std::string PartialPath(const std::string& path) { return path + ".partial"; }

}  // namespace

absl::StatusOr<DurableFile> DurableFile::Create(const std::string& path) {
  ASSIGN_OR_RETURN(UniqueFd fd,
                   OpenFile(PartialPath(path), O_WRONLY | O_CREAT | O_TRUNC));
  return DurableFile(path, std::move(fd));
}

DurableFile::~DurableFile() {
  if (fd_.valid()) unlink(PartialPath(path_).c_str());
}

absl::Status DurableFile::Append(std::string_view bytes) {
  checksum_.Add(bytes);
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
  if (lseek(fd_.get(), 0, SEEK_SET) != 0) return SystemError("seek in", path_);
  return WriteAll(fd_.get(), bytes, path_);
}

absl::Status DurableFile::Commit() {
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
  ASSIGN_OR_RETURN(const UniqueFd fd, OpenFile(path, O_RDONLY | O_DIRECTORY));
  return fsync(fd.get()) == 0 ? absl::OkStatus() : SystemError("sync", path);
}

absl::Status RenameDurably(const std::string& from, const std::string& to) {
  RETURN_IF_ERROR(FileConfinement().Check(ParentFolder(from)));
  RETURN_IF_ERROR(FileConfinement().Check(ParentFolder(to)));
  if (std::rename(from.c_str(), to.c_str()) != 0) {
    return SystemError("put in place", to);
  }
  return SyncFolder(ParentFolder(to));
}

absl::Status ReplaceSymlink(const std::string& link,
                            const std::string& target) {
  RETURN_IF_ERROR(FileConfinement().Check(ParentFolder(link)));
  const std::string partial = PartialPath(link);
  unlink(partial.c_str());
  if (symlink(target.c_str(), partial.c_str()) != 0) {
    return SystemError("create the link", link);
  }
  return RenameDurably(partial, link);
}

}  // namespace lockstep
