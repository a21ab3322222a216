#pragma once

#include <string_view>

#include "base/status.h"

namespace lockstep {

// Refuses a file whose first bytes show it to be Parquet, an archive or another
// format that people take for a data file, and says how to convert it.
absl::Status RefuseForeignFormat(std::string_view start, std::string_view path);

}  // namespace lockstep
