// Reading the cases that tests/peer/chat_cases.py makes.
#pragma once

#include <string>

#include "data/chat/conversation.h"
#include "tests/jinja/golden_cases.h"

namespace lockstep {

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
