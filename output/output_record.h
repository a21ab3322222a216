// lockstep-output.json, which says whose an output folder is.
#pragma once

#include <optional>
#include <string>

#include "base/status.h"
#include "lockstep/internal/storage.pb.h"

namespace lockstep {

// nullopt if the folder has none.
absl::StatusOr<std::optional<internal::OutputRecord>> ReadOutputRecord(
    const std::string& output_dir);

absl::Status WriteOutputRecord(const std::string& output_dir,
                               internal::OutputRecord record);

// Such a job must go on, though its data has records that are now refused.
bool BegunByFirstRelease(const std::string& output_dir);

}  // namespace lockstep
