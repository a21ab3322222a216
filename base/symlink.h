#pragma once

#include <filesystem>
#include <string>

#include "base/buckets.h"

namespace lockstep {

// The link's target as it is written, or "" if `path` is no link.
inline std::string ReadLink(const std::string& path) {
  if (IsBucketPath(path))
    return ValueOrKeepError(InBucket(&Buckets::ReadLink, path), std::string());
  std::error_code error;
  return std::filesystem::read_symlink(path, error);
}

}  // namespace lockstep
