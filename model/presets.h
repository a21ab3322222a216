#pragma once

#include <string>

#include "base/status.h"
#include "model/hf_config.h"

namespace lockstep {

// A built-in model shape. Jobs name these, so a released one never changes.
absl::StatusOr<ModelConfig> PresetConfig(const std::string& name);

}  // namespace lockstep
