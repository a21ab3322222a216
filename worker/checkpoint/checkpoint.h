// A checkpoint is a folder with a safetensors file from each rank and a
// manifest. State is stored by parameter name and element, never by bucket or
// rank, so any layout of workers reads it.
#pragma once

#include <string>

#include "worker/trainer.h"

namespace lockstep {

// Every rank calls this. It writes its share, and waits for the others. Rank 0
// then calls `may_publish` and, if that allows, writes the manifest.
absl::Status SaveCheckpoint(Trainer& trainer, int rank, int step,
                            const std::string& folder,
                            const std::function<absl::Status()>& may_publish);

// Whether the folder has a manifest. Without one it is a save that never ended.
bool IsPublishedCheckpoint(const std::string& folder);

// The manifest goes first, so a removal that is cut short leaves no damage.
absl::Status RemoveCheckpoint(const std::string& folder);

struct Checkpoint {
  int step = 0;
  UpdateState state;
  OptimizerSources sources;
};

enum class Verify { kStructure, kChecksums };

// Errors: FAILED_PRECONDITION if a newer release wrote it, which no older
// checkpoint should hide; otherwise it is damaged.
absl::StatusOr<Checkpoint> OpenCheckpoint(const std::string& folder,
                                          Verify verify);

}  // namespace lockstep
