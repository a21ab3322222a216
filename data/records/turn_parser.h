#pragma once

#include <string_view>
#include <vector>

#include "base/status.h"
#include "data/chat/conversation.h"
#include "data/finding.h"
#include "data/jinja/value.h"

namespace lockstep {

// The messages of a list of {role, content} or of ShareGPT's {from, value}.
// Roles get their usual names, content parts are joined, and tool calls
// in any of their spellings become `tool_calls`. `name` is
// the list's path in errors, which do not name the file or line.
absl::StatusOr<std::vector<Message>> ParseTurns(const Value& turns,
                                                std::string_view name,
                                                Findings& findings);

bool IsKnownRole(const Value& role);

}  // namespace lockstep
