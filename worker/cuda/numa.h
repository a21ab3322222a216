#pragma once

#include <string>

#include "base/status.h"

namespace lockstep {

// Keeps this thread, and any that it starts, on those of its cores that belong
// to the node. Linux then places the memory that they touch there too. If it
// has none of them, nothing changes.
absl::Status BindToNumaNode(int node, const std::string& sysfs = "/sys");

}  // namespace lockstep
