#pragma once

#include <string>

#include "output/exports.h"
#include "output/saved_job.h"
#include "worker/storage/hugging_face/export_files.h"
#include "worker/storage/hugging_face/hf_weights.h"

namespace lockstep {

struct ExportedValues {
  ParameterSource start;  // For the frozen parameters.
  ParameterSource trained;
  Wrapping wrapping;
};

struct ExportOptions {
  // Weights are split into files of about this size.
  int64_t max_file_bytes = int64_t{5} << 30;
  // Leaves out the merged model. The job must have an adapter.
  bool adapter_only = false;
};

// Fills the empty `folder` with the model as transformers loads it: the weights
// in the job's precision with any adapter merged in, config, tokenizer, chat
// template and generation config, and under lockstep/ the job and a checksum of
// every file. It holds only a few pieces of a tensor at a time.
absl::Status ExportModel(const ExportedValues& values,
                         const v1::ResolvedJob& job, const ExportFiles& files,
                         const ExportOptions& options,
                         const std::string& folder);

// Fills the empty `folder` with only the two files that PEFT and samplers load.
absl::Status ExportAdapter(const ExportedValues& values,
                           const v1::ResolvedJob& job,
                           const std::string& folder);

// Reads an export through, and names a file that is missing or has changed.
absl::Status VerifyExport(const std::string& folder);

// In a bucket, an export is whole only while it has its checksums.
bool IsFinishedExport(const std::string& folder);
absl::Status MarkExportUnfinished(const std::string& folder);

// What `lockstep export` holds in a prefix while it writes there.
inline constexpr const char* kExportLockName = ".lockstep-export";

// Whether it holds only the files that it was written with.
bool HoldsOnlyExportedFiles(const std::string& folder);

}  // namespace lockstep
