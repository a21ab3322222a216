#pragma once

#include <optional>
#include <string>
#include <vector>

#include "data/chat/value.h"

namespace lockstep {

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
  Value tools;  // A list of JSON schemas, or undefined.

  bool operator==(const Conversation&) const = default;
};

}  // namespace lockstep
