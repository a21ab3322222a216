// Where this machine keeps what it can make or download again.
#pragma once

#include <string>

#include "base/status.h"

namespace lockstep {

// $LOCKSTEP_CACHE_DIR, or else `lockstep` in the user's cache folder.
std::string CacheFolder();

// A cache gives away the contents of files that other users may not read.
absl::Status CreatePrivateCacheFolder(const std::string& folder);
absl::Status MakePrivate(const std::string& path);

// How much each such folder may hold.
absl::StatusOr<double> CacheLimitBytes(const std::string& folder);

}  // namespace lockstep
