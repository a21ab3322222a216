#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "base/status.h"

namespace lockstep {

struct YamlNode {
  enum class Kind : uint8_t { kNull, kScalar, kSequence, kMapping };
  // Aliases share a node.
  using Pointer = std::shared_ptr<const YamlNode>;

  Kind kind = Kind::kNull;
  std::string text;
  bool is_quoted = false;
  int line = 1;
  int depth = 1;
  std::vector<Pointer> children;  // A mapping's are keys and values in turn.
};

// Parses text that must hold at most one YAML document; none is a null node.
// `place` spells a line for errors.
absl::StatusOr<YamlNode> ParseYamlDocument(
    const std::string& text, const std::function<std::string(int line)>& place);

}  // namespace lockstep
