// Changing folders through descriptors, so that no link that is swapped into a
// path after its check can lead outside FileConfinement().
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "base/file.h"
#include "base/status.h"

namespace lockstep {

// A name within an open folder, for the *at system calls.
struct FolderEntry {
  // Follows the links in `path`, but not one at its end. `action` is for
  // errors, as in SystemError.
  static absl::StatusOr<FolderEntry> Of(const std::string& path,
                                        std::string_view action);

  UniqueFd folder;
  std::string name;
};

// Fails if `path` exists, so that only one caller can succeed.
absl::Status CreateNewFolder(const std::string& path, std::string_view action);

// CreateFolders, for a process that is confined.
absl::Status CreateConfinedFolders(const std::string& path);

// Sorted. `path` only names the folder in errors.
absl::StatusOr<std::vector<std::string>> ListOpenFolder(
    const UniqueFd& folder, const std::string& path);

// Removes `name` and all that it holds, and follows no link.
absl::Status RemoveFromFolder(const UniqueFd& folder, const std::string& name,
                              const std::string& path);

}  // namespace lockstep
