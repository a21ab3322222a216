#pragma once

#include <string>

#include "data/rollouts/rollout.h"

namespace lockstep {

// Reads a file or pipe of JSON objects, each a rollout. Other keys are ignored.
// It checks only the values' types; RolloutChecker does the rest.
absl::StatusOr<Rollouts> ReadRolloutFile(const std::string& path);

}  // namespace lockstep
