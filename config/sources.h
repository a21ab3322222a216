// Resolving a job's data sources to files.
#pragma once

#include <functional>

#include "config/resolve.h"

namespace lockstep {

// Lists each source's files in the resolution's job. Those on the Hub are
// pinned to a commit.
absl::Status ResolveSources(Resolution& resolution, const AllowedPaths& allowed,
                            const std::function<bool()>& cancelled);

}  // namespace lockstep
