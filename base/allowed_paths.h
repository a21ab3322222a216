#pragma once

#include <string>
#include <vector>

#include "base/status.h"

namespace lockstep {

// The folders under which files may be used. With none, any file may be.
class AllowedPaths {
 public:
  AllowedPaths() = default;
  // Symbolic links in `folders` are resolved now.
  explicit AllowedPaths(const std::vector<std::string>& folders);

  const std::vector<std::string>& folders() const { return folders_; }

  // Follows every symbolic link in `path`, which need not exist.
  // Errors: PERMISSION_DENIED, which does not say where the path leads.
  absl::Status Check(const std::string& path) const;
  // Checks where a descriptor really leads, whatever has become of its `path`.
  absl::Status CheckOpened(int fd, const std::string& path) const;
  // Whether `folder` is allowed, or lies above one that is.
  bool MayList(const std::string& folder) const;

 private:
  absl::Status CheckResolved(const std::string& resolved,
                             const std::string& path) const;

  std::vector<std::string> folders_;
};

// Holds all that this process does through base/file.h and base/durable_file.h
// to these paths. Call it while no other thread uses files.
void ConfineFiles(AllowedPaths allowed);
const AllowedPaths& FileConfinement();

// The same for one thread, while it lives.
class ScopedFileConfinement {
 public:
  explicit ScopedFileConfinement(AllowedPaths allowed);
  ScopedFileConfinement(const ScopedFileConfinement&) = delete;
  ~ScopedFileConfinement();

 private:
  const AllowedPaths allowed_;
  const AllowedPaths* outer_;
};

}  // namespace lockstep
