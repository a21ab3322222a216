#include "base/file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <filesystem>

#include "base/allowed_paths.h"
#include "base/buckets.h"
#include "base/folder_entry.h"
#include "base/units.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

absl::Status ToStatus(std::error_code error, std::string_view action,
                      std::string_view path) {
  if (!error) return absl::OkStatus();
  errno = error.value();
  return SystemError(action, path);
}

// Creating a file is a change, so it cannot be checked afterwards.
absl::StatusOr<UniqueFd> OpenOrCreate(const std::string& path, int flags) {
  UniqueFd fd;
  if ((flags & O_CREAT) == 0 || FileConfinement().folders().empty()) {
    fd = UniqueFd(open(path.c_str(), flags, 0666));
    if (!fd.valid()) return SystemError("open", path);
    return fd;
  }
  ASSIGN_OR_RETURN(const FolderEntry entry,
                   FolderEntry::Of(RealPath(path), "open"));
  fd = UniqueFd(
      openat(entry.folder.get(), entry.name.c_str(), flags | O_NOFOLLOW, 0666));
  if (!fd.valid()) return SystemError("open", path);
  return fd;
}

absl::StatusOr<std::string> ReadStart(const std::string& path,
                                      int64_t max_bytes, Pipes pipes) {
  if (IsBucketPath(path)) return InBucket(&Buckets::Read, path, max_bytes);
  ASSIGN_OR_RETURN(const UniqueFd fd, OpenToRead(path, pipes));
  return ReadUpTo(fd.get(), max_bytes, path);
}

}  // namespace

UniqueFd::~UniqueFd() {
  if (valid()) close(fd_);
}

absl::StatusOr<UniqueFd> OpenFile(const std::string& path, int flags) {
  if (IsBucketPath(path)) {
    if ((flags & O_ACCMODE) == O_RDONLY)
      return InBucket(&Buckets::Download, path);
    return InvalidArgument(
        "{} is in a bucket, where such a file cannot be written. Name a local "
        "path.",
        path);
  }
  RETURN_IF_ERROR(FileConfinement().Check(path));
  ASSIGN_OR_RETURN(UniqueFd fd,
                   OpenOrCreate(path, (flags & ~O_TRUNC) | O_CLOEXEC));
  // A link may have been swapped in since, so nothing is cut before this.
  RETURN_IF_ERROR(FileConfinement().CheckOpened(fd.get(), path));
  if ((flags & O_TRUNC) != 0 && ftruncate(fd.get(), 0) != 0)
    return SystemError("empty", path);
  return fd;
}

absl::StatusOr<UniqueFd> OpenToRead(const std::string& path, Pipes pipes) {
  if (pipes == Pipes::kAllowed) return OpenFile(path, O_RDONLY);
  // Without O_NONBLOCK, opening a named pipe would wait for a writer.
  ASSIGN_OR_RETURN(UniqueFd fd, OpenFile(path, O_RDONLY | O_NONBLOCK));
  struct stat facts {};
  if (fstat(fd.get(), &facts) != 0) return SystemError("inspect", path);
  if (S_ISREG(facts.st_mode)) return fd;
  return InvalidArgument("{} is not a regular file. Name a file on disk.",
                         path);
}

absl::Status WriteAll(int fd, std::string_view bytes, std::string_view path) {
  while (!bytes.empty()) {
    const ssize_t written = write(fd, bytes.data(), bytes.size());
    if (written < 0 && errno == EINTR) continue;
    if (written < 0) return SystemError("write", path);
    bytes.remove_prefix(written);
  }
  return absl::OkStatus();
}

absl::StatusOr<std::string> ReadUpTo(int fd, int64_t max_bytes,
                                     std::string_view path) {
  constexpr int64_t kChunkBytes = 1 << 16;
  std::string bytes;
  int64_t filled = 0;
  while (filled < max_bytes) {
    bytes.resize(std::min(max_bytes, filled + kChunkBytes));
    const ssize_t count = read(fd, &bytes[filled], bytes.size() - filled);
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) return SystemError("read", path);
    if (count == 0) break;
    filled += count;
  }
  bytes.resize(filled);
  return bytes;
}

absl::StatusOr<std::string> ReadFile(const std::string& path, int64_t max_bytes,
                                     Pipes pipes) {
  ASSIGN_OR_RETURN(std::string bytes, ReadStart(path, max_bytes + 1, pipes));
  if (std::ssize(bytes) > max_bytes) {
    return InvalidArgument(
        "{} is over the limit of {} for such a file. Check that it is the "
        "file you meant.",
        path, FormatBytes(max_bytes));
  }
  return bytes;
}

std::string JoinPath(const std::string& folder, std::string_view name) {
  if (IsBucketPath(name)) return std::string(name);
  return fs::path(folder) / name;
}

std::string AbsolutePath(const std::string& path) {
  if (IsBucketPath(path)) return CleanBucketPath(path);
  std::error_code error;
  fs::path clean;
  for (const fs::path& part : fs::absolute(path, error)) {
    // After a symbolic link, ".." is the parent of the link's target.
    if (part == ".." && clean.filename() != ".." &&
        !fs::is_symlink(clean, error)) {
      clean = clean.parent_path();
    } else if (part != "." && !part.empty()) {
      clean /= part;
    }
  }
  return clean;
}

std::string ParentFolder(const std::string& path) {
  if (IsBucketPath(path)) return CleanBucketPath(path + "/..");
  return fs::path(AbsolutePath(path)).parent_path();
}

std::string FileName(const std::string& path) {
  return fs::path(path).filename();
}

std::string RealPath(const std::string& path) {
  if (IsBucketPath(path)) {
    return ValueOrKeepError(InBucket(&Buckets::FollowLinks, path),
                            CleanBucketPath(path));
  }
  std::error_code error;
  const fs::path real = fs::weakly_canonical(AbsolutePath(path), error);
  return error ? AbsolutePath(path) : real.string();
}

bool IsAtOrUnder(const std::string& path, const std::string& folder) {
  return !path.empty() && !folder.empty() && path.starts_with(folder) &&
         (path.size() == folder.size() || folder.ends_with('/') ||
          path[folder.size()] == '/');
}

bool PathExists(const std::string& path) {
  if (IsBucketPath(path)) {
    const auto stamp = InBucket(&Buckets::Stamp, path);
    if (stamp.ok() && *stamp) return true;
    // Unlike that of a HEAD, a listing's refusal gives its reason.
    if (!absl::IsPermissionDenied(stamp.status()))
      KeepBucketError(stamp.status());
    return IsFolder(path);
  }
  std::error_code error;
  return fs::exists(path, error);
}

bool IsFolder(const std::string& path) {
  if (IsBucketPath(path))
    return ValueOrKeepError(InBucket(&Buckets::IsFolder, path), false);
  std::error_code error;
  return fs::is_directory(path, error);
}

absl::Status CreateFolders(const std::string& path) {
  if (IsBucketPath(path)) return Buckets::For(path).status();
  if (!FileConfinement().folders().empty()) return CreateConfinedFolders(path);
  std::error_code error;
  fs::create_directories(path, error);
  return ToStatus(error, "create the folder", path);
}

absl::Status CreateFolder(const std::string& path) {
  if (IsBucketPath(path)) return Buckets::For(path).status();
  RETURN_IF_ERROR(FileConfinement().Check(path));
  absl::Status created = CreateNewFolder(path, "create the folder");
  return created.ok() || IsFolder(path) ? absl::OkStatus() : std::move(created);
}

absl::Status RemoveRecursively(const std::string& path) {
  if (IsBucketPath(path)) return InBucket(&Buckets::RemoveRecursively, path);
  // A link is removed, and not followed.
  RETURN_IF_ERROR(FileConfinement().Check(ParentFolder(path)));
  const absl::StatusOr<FolderEntry> entry = FolderEntry::Of(path, "remove");
  if (entry.ok()) return RemoveFromFolder(entry->folder, entry->name, path);
  const bool is_absent =
      absl::IsNotFound(entry.status()) ||
      (PathExists(ParentFolder(path)) && !IsFolder(ParentFolder(path)));
  return is_absent ? absl::OkStatus() : entry.status();
}

absl::StatusOr<std::vector<std::string>> ListFolder(const std::string& folder) {
  if (IsBucketPath(folder)) return InBucket(&Buckets::List, folder);
  RETURN_IF_ERROR(FileConfinement().Check(folder));
  const UniqueFd fd(open(folder.c_str(), O_PATH | O_DIRECTORY | O_CLOEXEC));
  if (!fd.valid() && errno == ENOENT) return std::vector<std::string>();
  if (!fd.valid()) return SystemError("list", folder);
  RETURN_IF_ERROR(FileConfinement().CheckOpened(fd.get(), folder));
  return ListOpenFolder(fd, folder);
}

}  // namespace lockstep
