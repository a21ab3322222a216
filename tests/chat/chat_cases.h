// Reading the cases that tests/peer/chat_cases.py makes.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "base/status.h"
#include "data/chat/conversation.h"
#include "data/chat/value_parser.h"

namespace lockstep {

inline absl::StatusOr<std::vector<Value>> ParseCases(std::string_view jsonl) {
  std::vector<Value> cases;
  for (size_t end = 0; (end = jsonl.find('\n')) != jsonl.npos;) {
    ASSIGN_OR_RETURN(Value row, ParseValue(jsonl.substr(0, end), "cases",
                                           std::ssize(cases) + 1));
    cases.push_back(std::move(row));
    jsonl.remove_prefix(end + 1);
  }
  return cases;
}

// Every field goes through untouched, as it does to transformers.
inline Conversation ConversationOf(const Value& row) {
  Conversation conversation = {.tools = row["tools"]};
  for (const Value& message : row["messages"].items()) {
    conversation.messages.push_back(
        {.role = std::string(message["role"].text()), .fields = message});
  }
  return conversation;
}

}  // namespace lockstep
