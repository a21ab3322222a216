#pragma once

#include <string>
#include <string_view>

#include "base/file.h"
#include "proto/message_io.h"

namespace lockstep {

// Reads a stored message that has a `format_version`. `if_damaged` completes
// "The file is damaged, so ...".
template <typename Record>
absl::Status ReadVersionedJson(const std::string& path, int newest_version,
                               std::string_view if_damaged, Record& record) {
  ASSIGN_OR_RETURN(const std::string json, ReadFile(path, 128 << 20));
  if (!FromJson(json, record).ok() || record.format_version() < 1)
    return DataLoss("{} is damaged, so {}.", path, if_damaged);
  if (record.format_version() <= newest_version) return absl::OkStatus();
  return FailedPrecondition(
      "{} has format version {}, but this release reads up to {}. Upgrade "
      "Lockstep.",
      path, record.format_version(), newest_version);
}

}  // namespace lockstep
