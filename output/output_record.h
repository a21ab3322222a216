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

// A job's `model` link moves when that job trains on. For a path that leads to
// an export, this is the export's own, which never changes; else `model_dir`.
std::string LastingModelPath(const std::string& model_dir);

// Such a job must go on, though its data has records that are now refused.
bool BegunByFirstRelease(const std::string& output_dir);

}  // namespace lockstep
