#pragma once

#include <memory>
#include <string>

#include "lockstep/internal/worker_task.pb.h"
#include "worker/storage/hugging_face/hf_export.h"

namespace lockstep {

// The model in one of an output folder's checkpoints. The job does not prune
// that checkpoint while this lives.
struct KeptModel {
  static absl::StatusOr<KeptModel> Open(
      const std::string& output_dir, const internal::CheckpointChoice& choice);

  int step = 0;
  std::string notice;  // Says if a better step than the chosen one is gone.
  v1::ResolvedJob job;
  ExportFiles files;
  ExportedValues values;
  std::shared_ptr<const UniqueFd> hold;
};

}  // namespace lockstep
