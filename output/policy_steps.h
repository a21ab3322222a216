// What a policy job keeps of each step, under policy-steps/ in its output
// folder: the rollouts, until no checkpoint needs them; the weights, for a few
// steps; and the answer, for good.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/status.h"
#include "lockstep/internal/policy_steps.pb.h"

namespace lockstep {

inline constexpr int kStoredRolloutsVersion = 1;
inline constexpr int kStepAnswerVersion = 1;

enum class StepFile : uint8_t { kRollouts, kWeights, kAnswer };

std::string StepFolderPath(const std::string& output_dir, StepFile kind);
std::string StepFilePath(const std::string& output_dir, StepFile kind,
                         int step);

// The steps that have such a file, in ascending order.
absl::StatusOr<std::vector<int>> ListStepFiles(const std::string& output_dir,
                                               StepFile kind);
absl::Status RemoveStepFilesThrough(const std::string& output_dir,
                                    StepFile kind, int last_step);

// None if the step has not been taken.
absl::StatusOr<std::optional<internal::StepAnswer>> ReadStepAnswer(
    const std::string& output_dir, int step);

}  // namespace lockstep
