#pragma once

#include <string>

#include "lockstep/internal/worker_task.pb.h"
#include "worker/storage/hugging_face/hf_export.h"

namespace lockstep {

// The model in one of an output folder's checkpoints. It takes no lock, and
// stays readable if the job prunes that checkpoint.
struct KeptModel {
  static absl::StatusOr<KeptModel> Open(
      const std::string& output_dir, const internal::CheckpointChoice& choice);

  int step = 0;
  std::string notice;  // Says if a better step than the chosen one is gone.
  v1::ResolvedJob job;
  ExportFiles files;
  ExportedValues values;
};

// Writes the task's folder whole, or not at all.
absl::Status ExportCheckpoint(const internal::ExportTask& task);

}  // namespace lockstep
