#include "output/checkpoint_folders.h"

#include <algorithm>
#include <ranges>

#include "absl/strings/numbers.h"
#include "base/file.h"
#include "base/text.h"
#include "output/output_layout.h"

namespace lockstep {
namespace {

// The numbers of the folder's entries that are named PREFIX-NUMBER, descending.
absl::StatusOr<std::vector<int>> ListNumbered(const std::string& folder,
                                              const std::string& prefix) {
  ASSIGN_OR_RETURN(const std::vector<std::string> names, ListFolder(folder));
  std::vector<int> numbers;
  for (const std::string& name : names) {
    int number = 0;
    if (name.starts_with(prefix) &&
        absl::SimpleAtoi(name.substr(prefix.size()), &number))
      numbers.push_back(number);
  }
  std::ranges::sort(numbers, std::greater());
  return numbers;
}

}  // namespace

std::string AttemptPath(const std::string& output_dir, int attempt) {
  return JoinPath(output_dir,
                  fmt::format("{}/attempt-{:04}", kCheckpointsFolder, attempt));
}

std::string CheckpointPath(const std::string& attempt_path, int step) {
  return JoinPath(attempt_path, fmt::format("step-{:08}", step));
}

std::string ManifestPath(const std::string& checkpoint) {
  return JoinPath(checkpoint, "manifest.json");
}

bool IsPublishedCheckpoint(const std::string& checkpoint) {
  return PathExists(ManifestPath(checkpoint));
}

absl::StatusOr<std::vector<int>> ListAttempts(const std::string& output_dir) {
  return ListNumbered(JoinPath(output_dir, kCheckpointsFolder), "attempt-");
}

// By attempt first: what a later attempt saves replaces any higher step of an
// earlier one, which it must have found damaged.
absl::StatusOr<std::vector<CheckpointFolder>> ListCheckpointFolders(
    const std::string& output_dir) {
  ASSIGN_OR_RETURN(const std::vector<int> attempts, ListAttempts(output_dir));
  std::vector<CheckpointFolder> folders;
  for (const int attempt : attempts) {
    const std::string path = AttemptPath(output_dir, attempt);
    ASSIGN_OR_RETURN(const std::vector<int> steps, ListNumbered(path, "step-"));
    for (const int step : steps)
      folders.push_back({CheckpointPath(path, step), attempt, step});
  }
  return folders;
}

absl::StatusOr<std::vector<CheckpointFolder>> ListKeptCheckpoints(
    const std::string& output_dir) {
  ASSIGN_OR_RETURN(std::vector<CheckpointFolder> folders,
                   ListCheckpointFolders(output_dir));
  std::erase_if(folders, [](const CheckpointFolder& folder) {
    return !IsPublishedCheckpoint(folder.path);
  });
  if (!folders.empty()) return folders;
  return FailedPrecondition(
      "{} holds no checkpoint. Name a job's output_dir, once it has saved one.",
      output_dir);
}

absl::StatusOr<CheckpointFolder> FindKeptCheckpoint(
    const std::string& output_dir, int step) {
  constexpr size_t kMostListed = 20;
  ASSIGN_OR_RETURN(const std::vector<CheckpointFolder> kept,
                   ListKeptCheckpoints(output_dir));
  std::vector<std::string> steps;
  for (const CheckpointFolder& folder : kept) {
    if (step == 0 || folder.step == step) return folder;
    if (steps.size() < kMostListed)
      steps.insert(steps.begin(), std::to_string(folder.step));
  }
  return FailedPrecondition(
      "{} keeps no checkpoint of step {}. Use {}step {}.", output_dir, step,
      kept.size() > kMostListed ? "one that it keeps, such as " : "",
      ListAlternatives(steps));
}

}  // namespace lockstep
