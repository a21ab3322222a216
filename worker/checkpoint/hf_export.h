#pragma once

#include <optional>
#include <string>

#include "worker/checkpoint/export_files.h"
#include "worker/trainer.h"

namespace lockstep {

// Where in an export the job that made it is kept.
inline constexpr const char* kExportedJobPath = "lockstep/job.json";

struct ExportOptions {
  // Weights are split into files of about this size.
  int64_t max_file_bytes = int64_t{5} << 30;
};

// Fills the empty `folder` with the trainer's model as transformers loads it:
// the weights in the job's precision, config, tokenizer, chat template and
// generation config, and under lockstep/ the job and a checksum of every file.
absl::Status ExportModel(Trainer& trainer, const v1::ResolvedJob& job,
                         const ExportFiles& files, const ExportOptions& options,
                         const std::string& folder);

// Reads an export through, and names a file that is missing or has changed.
absl::Status VerifyExport(const std::string& folder);

// The job that made the model, if that was Lockstep.
std::optional<v1::JobSpec> ExportedJob(const std::string& folder);

}  // namespace lockstep
