// The folder lockstep-job: the job that last started in an output folder, and
// the files that its exports hold besides the weights.
#pragma once

#include <map>
#include <optional>
#include <string>

#include "base/status.h"
#include "lockstep/internal/storage.pb.h"

namespace lockstep {

// Contents by relative path.
using FileContents = std::map<std::string, std::string>;

// Where in an export the job that made it is kept.
inline constexpr const char* kExportedJobPath = "lockstep/job.json";

// It can be read as a tokenizer's folder.
std::string SavedFilesFolder(const std::string& output_dir);

absl::Status SaveJob(const std::string& output_dir, v1::ResolvedJob job,
                     const FileContents& files);

absl::StatusOr<internal::SavedJob> ReadSavedJob(const std::string& output_dir);
// Refuses a file that has changed.
absl::StatusOr<FileContents> ReadSavedFiles(const std::string& output_dir,
                                            const internal::SavedJob& saved);

// The job that made the model in `folder`, if that was Lockstep.
std::optional<v1::JobSpec> ExportedJob(const std::string& folder);

}  // namespace lockstep
