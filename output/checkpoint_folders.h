// Where an output folder keeps its checkpoints.
#pragma once

#include <string>
#include <vector>

#include "base/status.h"

namespace lockstep {

struct CheckpointFolder {
  std::string path;
  int attempt = 0;
  int step = 0;
};

std::string AttemptPath(const std::string& output_dir, int attempt);
std::string CheckpointPath(const std::string& attempt_path, int step);
std::string ManifestPath(const std::string& checkpoint);

// Without a manifest, the folder is a save that never ended.
bool IsPublishedCheckpoint(const std::string& checkpoint);

// Both list the newest first, and the second also saves that never ended.
absl::StatusOr<std::vector<int>> ListAttempts(const std::string& output_dir);
absl::StatusOr<std::vector<CheckpointFolder>> ListCheckpointFolders(
    const std::string& output_dir);

// The published ones, newest first. There is at least one.
absl::StatusOr<std::vector<CheckpointFolder>> ListKeptCheckpoints(
    const std::string& output_dir);

// The newest, for a `step` of 0. The error lists the steps that are kept.
absl::StatusOr<CheckpointFolder> FindKeptCheckpoint(
    const std::string& output_dir, int step);

}  // namespace lockstep
