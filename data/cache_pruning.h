// Keeping the token cache's folder within its bound. Beside each entry NAME
// lies NAME.lock, which whoever writes the entry holds. That file also names
// the entry's origin, and its time is that of the entry's last use.
#pragma once

#include <string>

#include "base/status.h"

namespace lockstep {

// `origin` stands for the paths and settings that the entry at `path` was asked
// for by. A cache that cannot be written is left as it is.
void NoteCacheUse(const std::string& path, const std::string& origin);

// Makes room for a new entry of `origin`. It removes the entries that this one
// supersedes, those of older formats, and what killed writers left. Then it
// removes the least recently used, down to LOCKSTEP_CACHE_GIB or else a tenth
// of the disk. An entry that some process holds or is writing stays.
// Errors: only a LOCKSTEP_CACHE_GIB that is no size.
absl::Status PruneTokenCache(const std::string& folder, int version,
                             const std::string& origin);

}  // namespace lockstep
