#pragma once

#include <array>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "data/jinja/value.h"

namespace lockstep {

// The names that templates and datasets have for a message's reasoning.
inline constexpr std::array<std::string_view, 3> kReasoningKeys = {
    "reasoning_content", "thinking", "reasoning"};

// All text is valid UTF-8.
struct Message {
  std::string role;
  std::optional<std::string> content;  // May be absent beside tool calls.
  // A dict of any other fields, such as tool_calls and reasoning_content.
  Value fields;
  // False makes an assistant message context only, as in a prompt.
  bool trained = true;

  bool operator==(const Message&) const = default;
};

struct Conversation {
  std::vector<Message> messages;
  Value tools;      // A list of JSON schemas, or undefined.
  Value documents;  // A list of texts to answer from, or undefined.
  Value variables;  // A dict of further inputs to the template, or undefined.

  bool operator==(const Conversation&) const = default;
};

}  // namespace lockstep
