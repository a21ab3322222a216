#include "output/policy_steps.h"

#include <algorithm>
#include <array>
#include <charconv>

#include "base/file.h"
#include "output/output_layout.h"
#include "proto/versioned_json.h"

namespace lockstep {
namespace {

constexpr std::string_view kStepPrefix = "step-";

std::string StepFileName(StepFile kind, int step) {
  constexpr std::array kSuffixes = {".pb", "", ".json"};
  return fmt::format("{}{:08}{}", kStepPrefix, step,
                     kSuffixes.at(static_cast<int>(kind)));
}

}  // namespace

std::string StepFolderPath(const std::string& output_dir, StepFile kind) {
  constexpr std::array kFolders = {"rollouts", "weights", "answers"};
  return JoinPath(JoinPath(output_dir, kPolicyStepsFolder),
                  kFolders.at(static_cast<int>(kind)));
}

std::string StepFilePath(const std::string& output_dir, StepFile kind,
                         int step) {
  return JoinPath(StepFolderPath(output_dir, kind), StepFileName(kind, step));
}

absl::StatusOr<std::vector<int>> ListStepFiles(const std::string& output_dir,
                                               StepFile kind) {
  ASSIGN_OR_RETURN(const std::vector<std::string> names,
                   ListFolder(StepFolderPath(output_dir, kind)));
  std::vector<int> steps;
  for (const std::string& name : names) {
    if (!name.starts_with(kStepPrefix)) continue;
    int step = 0;
    std::from_chars(name.data() + kStepPrefix.size(), name.data() + name.size(),
                    step);
    if (name == StepFileName(kind, step)) steps.push_back(step);
  }
  std::ranges::sort(steps);
  return steps;
}

absl::Status RemoveStepFilesThrough(const std::string& output_dir,
                                    StepFile kind, int last_step) {
  ASSIGN_OR_RETURN(const std::vector<int> steps,
                   ListStepFiles(output_dir, kind));
  for (const int step : steps) {
    if (step > last_step) break;
    RETURN_IF_ERROR(RemoveRecursively(StepFilePath(output_dir, kind, step)));
  }
  return absl::OkStatus();
}

absl::StatusOr<std::optional<internal::StepAnswer>> ReadStepAnswer(
    const std::string& output_dir, int step) {
  const std::string path = StepFilePath(output_dir, StepFile::kAnswer, step);
  if (!PathExists(path)) return std::nullopt;
  internal::StepAnswer answer;
  RETURN_IF_ERROR(ReadVersionedJson(path, kStepAnswerVersion,
                                    "that step's answer is lost. Restore it",
                                    answer));
  return answer;
}

}  // namespace lockstep
