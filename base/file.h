// File descriptors, paths and whole-file reads, with errors that name the path.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/status.h"

namespace lockstep {

// Owns a file descriptor, or none.
class UniqueFd {
 public:
  UniqueFd() = default;
  explicit UniqueFd(int fd) : fd_(fd) {}
  UniqueFd(UniqueFd&& other) noexcept : fd_(other.Release()) {}
  UniqueFd& operator=(UniqueFd other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~UniqueFd();

  int get() const { return fd_; }
  bool valid() const { return fd_ >= 0; }
  int Release() { return std::exchange(fd_, -1); }

 private:
  int fd_ = -1;
};

// open(2) with O_CLOEXEC added.
absl::StatusOr<UniqueFd> OpenFile(const std::string& path, int flags);

// A named pipe or a device could block for ever, so only a file that its user
// names on the command line may be one.
enum class Pipes : uint8_t { kRefused, kAllowed };

absl::StatusOr<UniqueFd> OpenToRead(const std::string& path,
                                    Pipes pipes = Pipes::kRefused);

// `path` only names the file in errors.
absl::Status WriteAll(int fd, std::string_view bytes, std::string_view path);

// Reads to the end, or to `max_bytes` if that comes first.
absl::StatusOr<std::string> ReadUpTo(int fd, int64_t max_bytes,
                                     std::string_view path);

// Refuses a file of more than `max_bytes`.
absl::StatusOr<std::string> ReadFile(const std::string& path, int64_t max_bytes,
                                     Pipes pipes = Pipes::kRefused);

// `name` itself if it is absolute.
std::string JoinPath(const std::string& folder, std::string_view name);
std::string AbsolutePath(const std::string& path);
std::string ParentFolder(const std::string& path);
std::string FileName(const std::string& path);
// With every symbolic link resolved, as far as the path exists.
std::string RealPath(const std::string& path);
// Compares the paths as they are spelled.
bool IsAtOrUnder(const std::string& path, const std::string& folder);

// These follow symbolic links.
bool PathExists(const std::string& path);
bool IsFolder(const std::string& path);

absl::Status CreateFolders(const std::string& path);
// Fails if the parent is missing, so that a removed folder stays removed.
absl::Status CreateFolder(const std::string& path);
absl::Status RemoveRecursively(const std::string& path);

// The names in `folder`, sorted; none if it does not exist.
absl::StatusOr<std::vector<std::string>> ListFolder(const std::string& folder);

}  // namespace lockstep
