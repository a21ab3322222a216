// What the file system says of a file's identity and of its last change.
#pragma once

#include <compare>
#include <cstdint>
#include <optional>
#include <string>

#include "base/file.h"

namespace lockstep {

// The same for all the names and links of one file.
struct FileId {
  uint64_t device = 0;
  uint64_t inode = 0;

  auto operator<=>(const FileId&) const = default;
};

struct FileStamp {
  // These follow links, and give nullopt if there is no such file.
  static std::optional<FileStamp> Of(const std::string& path);
  static std::optional<FileStamp> Of(const UniqueFd& fd);

  bool operator==(const FileStamp&) const = default;

  FileId id;
  int64_t size = 0;
  int64_t modified_ns = 0;
  int64_t changed_ns = 0;
};

// Whether `path` still leads to the open file.
bool IsFileAt(const UniqueFd& fd, const std::string& path);

}  // namespace lockstep
