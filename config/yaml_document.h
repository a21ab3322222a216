#pragma once

#include <yaml-cpp/yaml.h>

#include <functional>
#include <string>

#include "base/status.h"

namespace lockstep {

// Parses text that must hold at most one YAML document; none is a null node.
// `place` spells a position for errors.
absl::StatusOr<YAML::Node> ParseYamlDocument(
    const std::string& text,
    const std::function<std::string(const YAML::Mark&)>& place);

}  // namespace lockstep
