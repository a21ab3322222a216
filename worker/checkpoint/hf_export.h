#pragma once

#include <string>

#include "data/job_data.h"
#include "worker/trainer.h"

namespace lockstep {

// Where in an export the job that made it is kept.
inline constexpr const char* kExportedJobPath = "lockstep/job.json";

struct ExportOptions {
  // Where the job's tokenizer and starting model came from.
  TextSettings text;
  // Weights are split into files of about this size.
  int64_t max_file_bytes = int64_t{5} << 30;
};

// Fills the new `folder` with the trainer's model as transformers loads it: the
// weights in the job's precision, config, tokenizer, chat template and
// generation config, and under lockstep/ the job and a checksum of every file.
absl::Status ExportModel(Trainer& trainer, const v1::ResolvedJob& job,
                         const JobData& data, const ExportOptions& options,
                         const std::string& folder);

}  // namespace lockstep
